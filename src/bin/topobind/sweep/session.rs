//! Running the rounds one after another, until they end or something stops them.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};
use signal_hook::consts::{SIGINT, SIGTERM};
use topobind_gpu::sweep::config::{self, Entry};
use topobind_gpu::sweep::{Device, Measurement, Observer, Runner, Transfer};

use super::args::{Args, Preset};
use super::report::{End, Printer, Summary};
use super::work::Entries;
use crate::failure::Failure;
use crate::output;

/// Without a limit of the user's, `sweep` and `rsweep` would run for longer than any machine lasts.
const USUAL_TIME_LIMIT: Duration = Duration::from_secs(60);

fn is_open_ended(args: &Args) -> bool {
    matches!(args.chosen_preset(), Some(Preset::Sweep | Preset::Rsweep))
}

/// Holds back the first error of a stream and drops what follows, so that a sweep whose stdout is
/// full or closed still runs to its end and has the right exit status.
struct DeferErrors<'a> {
    out: &'a mut dyn Write,
    result: io::Result<()>,
}

impl Write for DeferErrors<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.result.is_ok() {
            self.result = self.out.write_all(bytes);
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        if self.result.is_ok() {
            self.result = self.out.flush();
        }
        Ok(())
    }
}

/// Shows progress on a terminal, and tells the runner when to stop.
struct Watch {
    bar: ProgressBar,
    interrupted: Arc<AtomicBool>,
    start: Instant,
    time_limit: Option<Duration>,
}

impl Watch {
    fn new(args: &Args, total: Option<u64>) -> io::Result<Self> {
        let interrupted = Arc::new(AtomicBool::new(false));
        for signal in [SIGINT, SIGTERM] {
            // A second signal ends the process, in case the first finds it blocked in a driver.
            signal_hook::flag::register_conditional_default(signal, interrupted.clone())?;
            signal_hook::flag::register(signal, interrupted.clone())?;
        }
        let template = if total.is_some() {
            "{bar:24} round {pos} of {len}, {elapsed}"
        } else {
            "{spinner} round {pos}, {elapsed}"
        };
        let style = ProgressStyle::with_template(template).map_err(io::Error::other)?;
        let bar = ProgressBar::new(total.unwrap_or(0)).with_style(style);
        let usual = (is_open_ended(args) && args.test_limit.is_none()).then_some(USUAL_TIME_LIMIT);
        let time_limit = args.time_limit.or(usual).filter(|limit| !limit.is_zero());
        Ok(Self { bar, interrupted, start: Instant::now(), time_limit })
    }

    fn reason_to_stop(&self) -> Option<End> {
        let late = self.time_limit.is_some_and(|limit| self.start.elapsed() >= limit);
        let interrupted = self.interrupted.load(Ordering::Relaxed);
        interrupted.then_some(End::Interrupted).or(late.then_some(End::TimeLimit))
    }
}

impl Observer for Watch {
    fn waiting(&mut self, _: &[Device]) {
        self.bar.tick();
    }

    fn iteration_done(&mut self) {
        self.bar.tick();
    }

    fn should_stop(&mut self) -> bool {
        self.reason_to_stop().is_some()
    }
}

struct Session<'a> {
    args: &'a Args,
    runner: &'a mut Runner,
    watch: Watch,
    printer: Printer,
    replay: Option<(&'a Path, File)>,
    summary: Summary,
    /// Why it could not go on.
    refusal: Option<Failure>,
}

/// Runs the entries and reports them. `seed` is given if anything is random.
pub fn run(
    args: &Args,
    runner: &mut Runner,
    (entries, total): Entries,
    seed: Option<u64>,
) -> Result<Summary, Failure> {
    let test_limit = args.test_limit.filter(|limit| *limit > 0);
    let replay = match args.replay.as_deref() {
        Some(path) => {
            output::spare_unless_ours("--replay (SWEEP_FILE)", path, &output::REPLAY_MARKS)?;
            let start =
                |mut file: File| file.write_all(output::REPLAY_MARKS[0].as_bytes()).map(|()| file);
            let file = File::create(path).and_then(start);
            Some((path, file.map_err(|error| cannot_write(path, &error))?))
        }
        None => None,
    };
    let mut session = Session {
        args,
        watch: Watch::new(args, total.into_iter().chain(test_limit).min())?,
        printer: Printer::new(args, runner.kind()),
        runner,
        replay,
        summary: Summary { end: End::Done, rounds: 0, verified: 0, failed: 0, notes: Vec::new() },
        refusal: None,
    };
    let written = output::stream(|out| {
        let mut out = DeferErrors { out, result: Ok(()) };
        session.printer.begin(&mut out, seed)?;
        session.summary.end = session.entries(&mut out, entries, test_limit)?;
        session.watch.bar.finish_and_clear();
        session.printer.end(&mut out, &session.summary)?;
        out.result
    });
    session.watch.bar.finish_and_clear();
    if session.summary.end == End::TimeLimit && args.time_limit.is_none() {
        log::info!(
            "stopped after {USUAL_TIME_LIMIT:?}; give --time-limit or --test-limit to run longer"
        );
    }
    match written.err().or(session.refusal) {
        Some(refusal) if session.summary.failed == 0 => return Err(refusal),
        Some(refusal) => log::error!("{}", refusal.message),
        None => {}
    }
    Ok(session.summary)
}

fn cannot_write(path: &Path, error: &io::Error) -> Failure {
    Failure::usage(format!("cannot write {}: {error}", path.display()))
}

impl Session<'_> {
    fn entries(
        &mut self,
        out: &mut DeferErrors<'_>,
        entries: impl Iterator<Item = Entry>,
        test_limit: Option<u64>,
    ) -> io::Result<End> {
        let bar = self.watch.bar.clone();
        out.flush()?;
        for entry in entries {
            if out.result.is_err() && is_open_ended(self.args) {
                return Ok(End::Interrupted);
            }
            let limited = test_limit.is_some_and(|limit| self.summary.rounds >= limit);
            if let Some(end) = limited.then_some(End::TestLimit).or(self.watch.reason_to_stop()) {
                return Ok(end);
            }
            let round = match entry {
                Entry::Echo(comment) => {
                    bar.suspend(|| self.printer.echo(out, &comment).and_then(|()| out.flush()))?;
                    continue;
                }
                Entry::Test(round) => round,
            };
            let results = match self.measure(&round) {
                Ok(results) => results,
                Err(refusal) => {
                    self.refusal = Some(refusal);
                    return Ok(End::Refused);
                }
            };
            bar.suspend(|| self.record(out, &results))?;
            bar.inc(1);
            let failed = results.iter().any(|result| result.outcome.is_failure());
            if failed && (self.runner.is_stuck() || !self.args.continue_on_error) {
                return Ok(End::Failure);
            }
        }
        Ok(self.watch.reason_to_stop().unwrap_or(End::Done))
    }

    fn measure(&mut self, round: &[Transfer]) -> Result<Vec<Measurement>, Failure> {
        if let Some((path, file)) = &mut self.replay {
            let line = config::line(round) + "\n";
            file.write_all(line.as_bytes()).map_err(|error| cannot_write(path, &error))?;
        }
        let results = self.runner.run(round, &self.args.options(), &mut self.watch);
        results
            .map_err(|no_room| Failure::usage(format!("round {} {no_room}", self.summary.rounds)))
    }

    fn record(&mut self, out: &mut dyn Write, results: &[Measurement]) -> io::Result<()> {
        let round = self.summary.rounds;
        self.summary.rounds += 1;
        for note in self.runner.notes() {
            if !self.summary.notes.contains(&note) {
                log::warn!("{note}");
                self.summary.notes.push(note);
            }
        }
        for Measurement { transfer, outcome } in results {
            self.summary.verified += u64::from(outcome.timing().is_some());
            if outcome.is_failure() {
                self.summary.failed += 1;
                log::error!("round {round}: {transfer}: {outcome}");
            }
        }
        self.printer.round(out, round, results)?;
        out.flush()
    }
}
