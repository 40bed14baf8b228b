//! A transfer over TCP. Every byte is verified.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use super::peer::PATIENCE;
use crate::preflight::messages::Sample;
use crate::sweep::Pattern;

/// The stream repeats after so many words: a prime, so that no packet passes in the place of another.
const PERIOD_WORDS: u64 = 32_749;
const PERIOD: usize = 4 * PERIOD_WORDS as usize;

/// Two periods, so that one may start anywhere.
static DATA: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let words = (0..PERIOD_WORDS).map(|index| Pattern::new(1).word(index));
    Vec::from_iter(words.flat_map(u32::to_le_bytes)).repeat(2)
});

/// Sends until the receiver closes the connection.
pub(super) fn send(stream: &mut TcpStream, duration: Duration) -> io::Result<()> {
    let start = Instant::now();
    stream.set_nodelay(false)?;
    while start.elapsed() < 2 * duration + PATIENCE {
        stream.write_all(&DATA)?;
    }
    Ok(())
}

/// The first quarter of the time is left out, in which TCP finds its pace.
pub(super) fn receive(stream: &mut TcpStream, duration: Duration) -> io::Result<Sample> {
    let (mut buffer, mut bytes) = (vec![0; PERIOD], 0);
    let (mut first, mut mark) = (None, None);
    loop {
        let (count, now) = (stream.read(&mut buffer)?, Instant::now());
        if count == 0 {
            return Err(io::Error::other("the sender has closed the connection"));
        }
        let (found, expected) = (&buffer[..count], &DATA[bytes % PERIOD..][..count]);
        if found != expected {
            let right = found.iter().zip(expected).take_while(|(a, b)| a == b).count();
            return Ok(Sample::Corrupt(format!("at byte {}", bytes + right)));
        }
        bytes += count;
        // Bytes that wait in the socket arrived earlier, so both ends of the time are put where none do.
        let is_due = |since: Instant, time: Duration| {
            now >= since + time + if count < PERIOD { Duration::ZERO } else { duration / 4 }
        };
        match mark {
            None if is_due(*first.get_or_insert(now), duration / 4) => mark = Some((now, bytes)),
            Some((then, before)) if is_due(then, duration * 3 / 4) => {
                return Ok(Sample::Rate(
                    (bytes - before) as f64 / (now - then).as_secs_f64() / 1e9,
                ));
            }
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use super::*;

    #[test]
    fn one_wrong_byte_is_found_wherever_it_lies() {
        for wrong in [0, PERIOD - 1, 3 * PERIOD + 17] {
            let listener = TcpListener::bind("127.0.0.1:0").unwrap();
            let mut stream = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
            let mut data = DATA.repeat(2);
            data[wrong] ^= 1;
            std::thread::spawn(move || listener.accept().unwrap().0.write_all(&data));
            let sample = receive(&mut stream, Duration::from_secs(600)).unwrap();
            assert_eq!(sample, Sample::Corrupt(format!("at byte {wrong}")));
        }
    }
}
