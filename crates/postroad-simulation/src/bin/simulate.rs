//! Runs seeds of the simulation on all cores, and says which of them break a guarantee.

use std::io::{Write, stdout};
use std::num::NonZeroUsize;
use std::panic::catch_unwind;
use std::process::ExitCode;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use clap::{Parser, value_parser};
use postroad_simulation::run;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::time::FormatTime;

/// A seed that takes this long spins at one instant of virtual time.
const SPINNING: Duration = Duration::from_secs(120);

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[derive(Parser)]
struct Arguments {
    /// The first seed
    #[arg(default_value_t = 0)]
    first: u64,
    /// How many seeds to run
    #[arg(long, default_value_t = 100_000, value_parser = value_parser!(u64).range(1..))]
    seeds: u64,
    /// Begin no seed after this many minutes
    #[arg(long, value_parser = value_parser!(u64).range(1..))]
    minutes: Option<u64>,
    /// How many run at once [default: one for each core]
    #[arg(long)]
    threads: Option<NonZeroUsize>,
    /// Run only the first, and print its plan, its disturbances, its commits and what its nodes log
    #[arg(long)]
    trace: bool,
}

/// Returns whether it passed.
fn passes(seed: u64) -> bool {
    let (sender, receiver) = std::sync::mpsc::channel();
    thread::spawn(move || sender.send(catch_unwind(|| run(seed).violations)));
    let violations = match receiver.recv_timeout(SPINNING) {
        Ok(Ok(violations)) => violations,
        Ok(Err(_)) => vec!["it panics".into()],
        Err(_) => {
            println!("seed {seed}: it does not end");
            std::process::exit(1)
        }
    };
    violations.first().inspect(|first| println!("seed {seed}: {first:.600}")).is_none()
}

fn main() -> ExitCode {
    let Arguments { first, seeds, minutes, threads, trace } = Arguments::parse();
    if trace {
        return print_trace(first);
    }
    let (started, [begun, ended, failed]) = (Instant::now(), [0; 3].map(AtomicU64::new));
    let has_time = || minutes.is_none_or(|minutes| started.elapsed().as_secs() / 60 < minutes);
    let work = || {
        while has_time()
            && let number = begun.fetch_add(1, Relaxed)
            && number < seeds
        {
            failed.fetch_add((!passes(first.wrapping_add(number))).into(), Relaxed);
            if (ended.fetch_add(1, Relaxed) + 1).is_multiple_of(1_000) {
                eprintln!("{ended:?} seeds in {:.0?}", started.elapsed());
            }
        }
    };
    let threads = threads.or_else(|| thread::available_parallelism().ok()).map_or(1, NonZeroUsize::get);
    thread::scope(|scope| (0..threads).for_each(|_| _ = scope.spawn(work)));
    println!("{ended:?} seeds from {first} in {:.0?}, of which {failed:?} failed", started.elapsed());
    ExitCode::from(u8::from(failed.into_inner() > 0))
}

/// Since the first line of the log, at which the run begins.
#[derive(Default)]
struct VirtualTime(std::sync::OnceLock<tokio::time::Instant>);

impl FormatTime for VirtualTime {
    fn format_time(&self, line: &mut Writer<'_>) -> std::fmt::Result {
        write!(line, "{:?}", self.0.get_or_init(tokio::time::Instant::now).elapsed())
    }
}

fn print_trace(seed: u64) -> ExitCode {
    tracing_subscriber::fmt()
        .with_timer(VirtualTime::default())
        .with_target(false)
        .log_internal_errors(false)
        .init();
    let report = run(seed);
    // Its reader may have seen enough.
    let _ = report.trace.iter().chain(&report.violations).try_for_each(|line| writeln!(stdout(), "{line}"));
    ExitCode::from(u8::from(!report.violations.is_empty()))
}
