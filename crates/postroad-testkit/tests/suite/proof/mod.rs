//! The guarantees as a whole, under faults that nobody has picked.

#[cfg(target_os = "linux")]
pub mod limits;
mod model;
mod parsers;
mod simulation;
#[cfg(target_os = "linux")]
mod soak;
#[cfg(unix)]
mod verify;

/// One of the figures that Linux gives for this process's memory.
#[cfg(target_os = "linux")]
fn kibibytes(figure: &str) -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    status.split_once(figure).unwrap().1.split_whitespace().nth(1).unwrap().parse().unwrap()
}
