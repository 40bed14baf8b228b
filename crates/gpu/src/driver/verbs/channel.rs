//! Reliable connections between two ports, and RDMA writes over them.

use std::ffi::{CStr, c_int};
use std::ops::Range;
use std::ptr;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::api::*;
use super::{Error, Loan, Port, Region, checked, made, setting};

/// The writes that are under way on each queue pair, and the most bytes in one.
const DEPTH: usize = 16;
const MESSAGE_BYTES: u64 = 1 << 20;
/// A lost packet is sent again after 4 µs times 2 to this power, 7 times: two seconds in all.
const TIMEOUT: u8 = 16;
/// After so long without a completion, a pause between looks costs no accuracy.
const SPIN: Duration = Duration::from_millis(5);
const PAUSE: Duration = Duration::from_micros(50);

/// What the other end needs to connect.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Endpoint {
    lid: u16,
    gid: [u64; 2],
    mtu: c_int,
    queue_pairs: Vec<u32>,
}

/// Memory that the other end may write.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Target {
    address: u64,
    key: u32,
}

/// One end of some queue pairs.
pub struct Channel {
    port: Port,
    gid: ibv_gid_entry,
    completions: Handle,
    queue_pairs: Vec<*mut ibv_qp>,
    /// On memory that an adapter may be using. They end only after the queue pairs.
    loans: Vec<Loan>,
}

// SAFETY: libibverbs lets any thread use its objects.
unsafe impl Send for Channel {}

impl Channel {
    pub fn new(port: &Port, queue_pairs: usize) -> Result<Self, Error> {
        let (adapter, gid, null) = (&*port.adapter, port.gid()?, ptr::null_mut());
        let entries = (DEPTH * queue_pairs) as c_int;
        // SAFETY: the context is open.
        let completions =
            made(unsafe { (adapter.api.ibv_create_cq)(adapter.context, entries, null, null, 0) })
                .map_err(|error| adapter.refusal("make a completion queue", &error))?;
        let mut channel = Self {
            port: port.clone(),
            gid,
            completions,
            queue_pairs: Vec::new(),
            loans: Vec::new(),
        };
        for _ in 0..queue_pairs {
            // SAFETY: it holds only numbers and raw pointers.
            let mut wanted: ibv_qp_init_attr = unsafe { zeroed() };
            (wanted.send_cq, wanted.recv_cq) = (completions, completions);
            (wanted.qp_type, wanted.sq_sig_all) = (IBV_QPT_RC, 1);
            let sizes = &mut wanted.cap;
            (sizes.max_send_wr, sizes.max_recv_wr, sizes.max_send_sge, sizes.max_recv_sge) =
                (DEPTH as u32, 1, 1, 1);
            // SAFETY: the domain and the completion queue outlive it.
            let pair = made(unsafe { (adapter.api.ibv_create_qp)(adapter.domain, &mut wanted) });
            channel
                .queue_pairs
                .push(pair.map_err(|error| adapter.refusal("make a reliable connection", &error))?);
        }
        Ok(channel)
    }

    pub fn endpoint(&self) -> Endpoint {
        // SAFETY: each is a queue pair that the library has made.
        let queue_pairs = self.queue_pairs.iter().map(|pair| unsafe { (**pair).qp_num }).collect();
        let ibv_port_attr { lid, active_mtu: mtu, .. } = self.port.attributes;
        Endpoint { lid, gid: self.gid.gid, mtu, queue_pairs }
    }

    pub fn connect(&mut self, other: &Endpoint) -> Result<(), Error> {
        if other.queue_pairs.len() != self.queue_pairs.len() {
            return Err(Error::Failed("the two ends differ in their queue pairs".to_owned()));
        }
        // SAFETY: it holds only numbers.
        let mut settings: ibv_qp_attr = unsafe { zeroed() };
        (settings.port_num, settings.qp_access_flags) = (self.port.number, IBV_ACCESS_REMOTE_WRITE);
        settings.path_mtu = self.port.attributes.active_mtu.min(other.mtu);
        (settings.max_rd_atomic, settings.max_dest_rd_atomic, settings.min_rnr_timer) = (1, 1, 12);
        (settings.timeout, settings.retry_cnt, settings.rnr_retry) = (TIMEOUT, 7, 7);
        let path = &mut settings.ah_attr;
        (path.dlid, path.port_num) = (other.lid, self.port.number);
        // A fabric may be lossless only in the class that jobs use.
        (path.sl, path.grh.traffic_class) =
            (setting("NCCL_IB_SL").unwrap_or(0), setting("NCCL_IB_TC").unwrap_or(0));
        // The first half of an InfiniBand address names the subnet.
        path.is_global = u8::from(self.port.is_ethernet || other.gid[0] != self.gid.gid[0]);
        (path.grh.dgid, path.grh.sgid_index, path.grh.hop_limit) =
            (other.gid, self.gid.gid_index as u8, 255);

        let to_receive = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
        let to_send = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN;
        let steps = [
            (IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS),
            (IBV_QPS_RTR, to_receive | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER),
            (IBV_QPS_RTS, to_send | IBV_QP_MAX_QP_RD_ATOMIC),
        ];
        for (pair, number) in self.queue_pairs.iter().zip(&other.queue_pairs) {
            for (state, mask) in steps {
                (settings.qp_state, settings.dest_qp_num) = (state, *number);
                // SAFETY: the queue pair is ours, and the settings are whole.
                checked(unsafe {
                    (self.port.adapter.api.ibv_modify_qp)(*pair, &mut settings, mask | IBV_QP_STATE)
                })
                .map_err(|error| {
                    Error::Failed(format!("{} cannot connect: {error}", self.port.name()))
                })?;
            }
        }
        Ok(())
    }

    /// Lets the other end write a region. No host thread can use it until this end is dropped.
    pub fn offer(&mut self, region: &Region) -> Result<Target, Error> {
        self.loans.extend(region.lend()?);
        Ok(Target { address: region.memory.address, key: region.keys().rkey })
    }

    /// Writes a range of a region to the same place in the target, so many times, and waits until it
    /// has arrived or nothing has for `stall`. After an error the channel is of no more use.
    pub fn write(
        &mut self,
        (from, range): (&Region, Range<u64>),
        to: Target,
        repeats: u64,
        stall: Duration,
    ) -> Result<(), Error> {
        assert!(range.start < range.end && range.end <= from.memory.bytes);
        let earlier = self.loans.len();
        self.loans.extend(from.lend()?);
        let count = self.queue_pairs.len();
        let parts = (count as u64).div_ceil(repeats.max(1));
        let size = (range.end - range.start).div_ceil(parts).min(MESSAGE_BYTES);
        let starts = (0..repeats).flat_map(|_| range.clone().step_by(size as usize));
        let mut messages = starts.map(|start| start..range.end.min(start + size));
        // The queue pair of each place that is free for a write.
        let mut free = Vec::from_iter((0..DEPTH).flat_map(|_| 0..count));
        let mut last_news = Instant::now();
        loop {
            while let Some(pair) = free.last().copied()
                && let Some(message) = messages.next()
            {
                free.pop();
                self.post(pair, from, to, message)?;
            }
            if free.len() == DEPTH * count {
                self.loans.truncate(earlier);
                return Ok(());
            }
            let quiet = last_news.elapsed();
            if self.collect(&mut free)? {
                last_news = Instant::now();
            } else if quiet > stall {
                let (name, seconds) = (self.port.name(), stall.as_secs_f64());
                return Err(Error::Failed(format!("{name} finished no write in {seconds} s")));
            } else if quiet > SPIN {
                std::thread::sleep(PAUSE);
            } else {
                std::thread::yield_now();
            }
        }
    }

    fn post(
        &self,
        pair: usize,
        from: &Region,
        to: Target,
        message: Range<u64>,
    ) -> Result<(), Error> {
        let (addr, length) =
            (from.memory.address + message.start, (message.end - message.start) as u32);
        let mut part = ibv_sge { addr, length, lkey: from.keys().lkey };
        // SAFETY: it holds only numbers and raw pointers.
        let mut write: ibv_send_wr = unsafe { zeroed() };
        (write.wr_id, write.sg_list, write.num_sge) = (pair as u64, &raw mut part, 1);
        (write.wr__rdma__remote_addr, write.wr__rdma__rkey) =
            (to.address.wrapping_add(message.start), to.key);
        write.opcode = IBV_WR_RDMA_WRITE;
        // SAFETY: this is what the header's inline function does. The adapter checks both ranges
        // against their keys, and the caller holds a loan of the source.
        let status = unsafe {
            ((*self.port.adapter.context).ops__post_send)(
                self.queue_pairs[pair],
                &mut write,
                &mut ptr::null_mut(),
            )
        };
        checked(status)
            .map_err(|error| Error::Failed(format!("{} takes no write: {error}", self.port.name())))
    }

    /// Frees the places of the writes that have arrived, and tells whether there was one.
    fn collect(&self, free: &mut Vec<usize>) -> Result<bool, Error> {
        let (adapter, failed) = (&self.port.adapter, |cause: &str| {
            Error::Failed(format!("{}: {cause}", self.port.name()))
        });
        // SAFETY: they hold only numbers.
        let mut done: [ibv_wc; DEPTH] = unsafe { zeroed() };
        // SAFETY: this is what the header's inline function does, and there is room for so many.
        let count = unsafe {
            ((*adapter.context).ops__poll_cq)(self.completions, DEPTH as c_int, done.as_mut_ptr())
        };
        let count =
            usize::try_from(count).map_err(|_| failed("its completion queue has failed"))?;
        for write in &done[..count] {
            if write.status != IBV_WC_SUCCESS {
                // SAFETY: the library has a constant text for any number.
                let text = unsafe { CStr::from_ptr((adapter.api.ibv_wc_status_str)(write.status)) };
                return Err(failed(&text.to_string_lossy()));
            }
            free.push(write.wr_id as usize);
        }
        Ok(count > 0)
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        let api = self.port.adapter.api;
        // SAFETY: they are ours, and the completion queue goes after those that use it.
        unsafe {
            self.queue_pairs.iter().for_each(|pair| _ = (api.ibv_destroy_qp)(*pair));
            (api.ibv_destroy_cq)(self.completions);
        }
    }
}

/// Both ends of a connection within one node.
pub struct Loop {
    sender: Channel,
    receiver: Channel,
}

impl Loop {
    pub fn new(from: &Port, to: &Port, queue_pairs: usize) -> Result<Self, Error> {
        let (mut sender, mut receiver) =
            (Channel::new(from, queue_pairs)?, Channel::new(to, queue_pairs)?);
        sender.connect(&receiver.endpoint())?;
        receiver.connect(&sender.endpoint())?;
        Ok(Self { sender, receiver })
    }

    /// As [`Channel::write`]. It gives the connection back unless that has failed.
    pub fn copy(
        mut self,
        from: (&Region, Range<u64>),
        to: &Region,
        repeats: u64,
        stall: Duration,
    ) -> Result<Self, Error> {
        let target = self.receiver.offer(to)?;
        self.sender.write(from, target, repeats, stall)?;
        self.receiver.loans.clear();
        Ok(self)
    }
}
