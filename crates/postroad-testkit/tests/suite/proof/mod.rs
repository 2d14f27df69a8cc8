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

/// This process's memory, without the pages of its program, which the system drops and reads again as it likes.
#[cfg(target_os = "linux")]
fn own_kibibytes() -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let figure = |name| -> u64 {
        status.split_once(name).unwrap().1.split_whitespace().nth(1).unwrap().parse().unwrap()
    };
    figure("RssAnon") + figure("VmSwap")
}
