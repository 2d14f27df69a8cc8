//! The `postroad` command.

use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

/// The system's takes a quarter of a relay's time.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[tokio::main]
async fn main() -> std::process::ExitCode {
    // Its report of a failed write would panic on a closed standard error.
    let log = tracing_subscriber::fmt::layer().log_internal_errors(false).with_writer(std::io::stderr);
    tracing_subscriber::registry()
        .with(log)
        .with(Targets::new().with_target("postroad", LevelFilter::WARN))
        .init();
    postroad::commands::Cli::main().await
}
