//! A process that `bench` or `verify` may kill. It is this program with the same arguments, and with its orders in a
//! variable.

use std::process::Stdio;
use std::{env, io};

use tokio::process::Command;

pub(super) fn command(variable: &str, orders: &str) -> io::Result<Command> {
    let mut command = Command::new(env::current_exe()?);
    command.args(env::args_os().skip(1)).env(variable, orders).kill_on_drop(true).stdin(Stdio::piped());
    Ok(command)
}

/// Ends this process once the one that has started it is gone.
pub(super) fn end_with_parent() -> io::Result<()> {
    let watch = || {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        std::process::exit(0)
    };
    std::thread::Builder::new().spawn(watch).map(drop)
}
