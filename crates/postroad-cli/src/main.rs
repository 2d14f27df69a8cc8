//! The `postroad` command.

use tracing_subscriber::filter::LevelFilter;

#[tokio::main(flavor = "current_thread")]
async fn main() -> std::process::ExitCode {
    // Its report of a failed write would panic on a closed standard error.
    let log = tracing_subscriber::fmt().log_internal_errors(false);
    log.with_writer(std::io::stderr).with_max_level(LevelFilter::WARN).init();
    postroad::commands::Cli::main().await
}
