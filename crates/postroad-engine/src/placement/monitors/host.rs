//! What Linux says that this process uses, and may use. Limits are read each time, as a container can be resized.

use std::path::{Component, Path, PathBuf};
use std::time::Duration;

/// cgroup v1 writes "no limit" as the highest multiple of the page size.
const UNLIMITED: u64 = 1 << 62;
/// The unit of times in `/proc`, whatever the kernel's own tick.
const TICK_MILLIS: u64 = 10;

#[derive(Debug)]
pub(super) struct Host {
    pub root: PathBuf,
}

impl Default for Host {
    fn default() -> Self {
        Self { root: "/".into() }
    }
}

impl Host {
    pub fn resident_bytes(&self) -> Option<u64> {
        field(&self.own("status")?, "VmRSS:")?.parse::<u64>().ok()?.checked_mul(1024)
    }

    pub fn memory_limit(&self) -> Option<u64> {
        let limits = self.cgroups("memory").into_iter().flat_map(|group| {
            // In v1 this also tells of a limit above the part of the tree that a container sees.
            let inherited = read(&group.join("memory.stat"))
                .and_then(|stat| field(&stat, "hierarchical_memory_limit ")?.parse().ok());
            [number(&group.join("memory.max")), number(&group.join("memory.limit_in_bytes")), inherited]
        });
        limits.flatten().filter(|&limit| limit < UNLIMITED).min()
    }

    pub fn cpu_time(&self) -> Option<Duration> {
        let stat = self.own("stat")?;
        // The program's name comes before the times, in brackets, and may hold any character.
        let mut ticks = stat.rsplit_once(')')?.1.split_whitespace().skip(11).map(|n| n.parse::<u64>().ok());
        let (user, system) = (ticks.next()??, ticks.next()??);
        Some(Duration::from_millis(user.checked_add(system)?.checked_mul(TICK_MILLIS)?))
    }

    /// Unlike `available_parallelism`, this does not round a quota to whole cores.
    pub fn cores(&self) -> Option<f64> {
        let allowed = self.own("status").and_then(|status| {
            let mask = field(&status, "Cpus_allowed:")?.chars().filter_map(|digit| digit.to_digit(16));
            Some(mask.map(|digit| f64::from(digit.count_ones())).sum())
        });
        let quotas = self.cgroups("cpu").into_iter().filter_map(|group| {
            let (quota, period): (u64, u64) = match read(&group.join("cpu.max")) {
                Some(max) => {
                    let (quota, period) = max.trim().split_once(' ')?;
                    (quota.parse().ok()?, period.parse().ok()?)
                }
                None => (number(&group.join("cpu.cfs_quota_us"))?, number(&group.join("cpu.cfs_period_us"))?),
            };
            (period > 0).then(|| quota as f64 / period as f64)
        });
        quotas.chain(allowed).reduce(f64::min)
    }

    /// The directories of the process's cgroup and of those above it, in v2 and in the v1 tree of `controller`.
    fn cgroups(&self, controller: &str) -> Vec<PathBuf> {
        let (Some(groups), Some(mounts)) = (self.own("cgroup"), self.own("mountinfo")) else {
            return Vec::new();
        };
        let lists = |list: &str, name: &str| list.split(',').any(|item| item == name);
        let trees = mounts.lines().filter_map(|mount| {
            let (place, filesystem) = mount.split_once(" - ")?;
            let listed_as = match filesystem.split(' ').collect::<Vec<_>>()[..] {
                ["cgroup2", ..] => "",
                ["cgroup", _, options] if lists(options, controller) => controller,
                _ => return None,
            };
            let own = groups.lines().find_map(|line| {
                let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
                lists(controllers, listed_as).then_some(Path::new(path))
            })?;
            // A container may have only its own branch mounted, while its path is given from the host's root.
            let mut place = place.split(' ').skip(3);
            let (branch, point) = (place.next()?, self.root.join(place.next()?.trim_start_matches('/')));
            let below = own.strip_prefix(branch).ok()?;
            let inside = below.components().all(|part| part != Component::ParentDir);
            inside.then(|| below.ancestors().map(move |group| point.join(group)))
        });
        trees.flatten().collect()
    }

    fn own(&self, file: &str) -> Option<String> {
        read(&self.root.join("proc/self").join(file))
    }
}

/// Lossy, because the names of the program and of unrelated mounts need not be UTF-8.
fn read(file: &Path) -> Option<String> {
    Some(String::from_utf8_lossy(&std::fs::read(file).ok()?).into_owned())
}

fn number(file: &Path) -> Option<u64> {
    read(file)?.trim().parse().ok()
}

/// The first word after `name`, on the line that starts with it.
fn field<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    text.lines().find_map(|line| line.strip_prefix(name))?.split_whitespace().next()
}
