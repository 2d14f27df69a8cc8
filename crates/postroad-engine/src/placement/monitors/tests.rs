use tempfile::TempDir;

use super::*;

const V2: &str = "30 20 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw\n";
/// As Docker mounts it: only the container's own branch.
const V1: &str = "31 20 0:27 /docker/a /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory\n\
                  32 20 0:28 /docker/a /sys/fs/cgroup/cpu,cpuacct ro - cgroup cgroup rw,cpu,cpuacct\n";
const V1_GROUPS: &str = "5:cpuset:/\n4:memory:/docker/a/app\n3:cpu,cpuacct:/docker/a\n0::/\n";

struct Root(TempDir);

impl Root {
    fn new(mounts: &str, groups: &str) -> Self {
        let root = Self(TempDir::new().unwrap());
        root.write("proc/self/mountinfo", mounts);
        root.write("proc/self/cgroup", groups);
        root.resident(100);
        root
    }

    fn write(&self, file: &str, text: &str) {
        let file = self.0.path().join(file);
        std::fs::create_dir_all(file.parent().unwrap()).unwrap();
        std::fs::write(file, text).unwrap();
    }

    fn cgroup(&self, file: &str, value: &str) {
        self.write(&format!("sys/fs/cgroup/{file}"), &format!("{value}\n"));
    }

    fn resident(&self, kib: u64) {
        self.write(
            "proc/self/status",
            &format!("Name:\tapp\nVmRSS:\t {kib} kB\nCpus_allowed:\t1,0000000b\n"),
        );
    }

    fn host(&self) -> Host {
        Host { root: self.0.path().into() }
    }

    fn memory(&self) -> Option<f64> {
        MemoryLoad { host: self.host(), ..MemoryLoad::new() }.read()
    }
}

#[test]
fn memory_is_against_the_lowest_v2_limit_above_the_process() {
    let root = Root::new(V2, "0::/pod/app\n");
    root.cgroup("pod/app/memory.max", "max");
    root.cgroup("other/memory.max", "1");
    assert_eq!(root.memory(), None);
    root.cgroup("pod/app/memory.max", "409600");
    assert_eq!(root.memory(), Some(25.0));
    root.cgroup("pod/memory.max", "204800");
    assert_eq!(root.memory(), Some(50.0));
}

#[test]
fn memory_is_against_the_lowest_v1_limit_above_the_process() {
    let root = Root::new(V1, V1_GROUPS);
    root.cgroup("memory/memory.limit_in_bytes", "9223372036854771712");
    assert_eq!(root.memory(), None);
    root.cgroup("memory/app/memory.limit_in_bytes", "409600");
    assert_eq!(root.memory(), Some(25.0));
    root.cgroup("memory/memory.stat", "rss 1\nhierarchical_memory_limit 204800");
    assert_eq!(root.memory(), Some(50.0));
}

#[test]
fn memory_rises_at_once_and_falls_gradually() {
    let (root, start) = (Root::new("", ""), Instant::now());
    let mut memory = MemoryLoad { host: root.host(), ..MemoryLoad::with_limit(1_024_000) };
    assert_eq!(memory.read_at(start), Some(10.0));
    root.resident(900);
    assert_eq!(memory.read_at(start), Some(90.0));
    root.resident(100);
    assert_eq!(memory.read_at(start + HALF_LIFE), Some(50.0));
}

#[test]
fn cores_are_the_least_of_the_affinity_mask_and_the_quotas() {
    let root = Root::new(V2, "0::/pod/app\n");
    root.cgroup("pod/app/cpu.max", "max 100000");
    assert_eq!(root.host().cores(), Some(4.0));
    root.cgroup("pod/cpu.max", "150000 100000");
    assert_eq!(root.host().cores(), Some(1.5));

    let root = Root::new(V1, V1_GROUPS);
    root.cgroup("cpu,cpuacct/cpu.cfs_period_us", "100000");
    root.cgroup("cpu,cpuacct/cpu.cfs_quota_us", "-1");
    assert_eq!(root.host().cores(), Some(4.0));
    root.cgroup("cpu,cpuacct/cpu.cfs_quota_us", "50000");
    assert_eq!(root.host().cores(), Some(0.5));
}

#[test]
fn cpu_approaches_the_share_of_its_cores_in_use() {
    let (root, start) = (Root::new("", ""), Instant::now());
    let mut cpu = CpuLoad { host: root.host(), ..CpuLoad::with_limit(2.0) };
    let readings = [0, 1, 2].map(|n| {
        root.write(
            "proc/self/stat",
            &format!("7 (a) b) S 1 1 1 0 -1 0 0 0 0 0 {} {} 9 9", n * 1000, n * 600),
        );
        cpu.read_at(start + HALF_LIFE * n)
    });
    assert_eq!(readings, [None, Some(40.0), Some(60.0)]);
}

#[test]
fn missing_or_garbled_files_give_no_reading() {
    let root = Root::new(" - \n - cgroup2\n1 - cgroup a", "::\n0");
    assert_eq!(root.memory(), None);
    root.write("proc/self/status", "VmRSS: 18446744073709551615 kB");
    root.write("proc/self/stat", ")");
    assert_eq!(
        (root.host().resident_bytes(), root.host().cpu_time(), root.host().cores()),
        (None, None, None)
    );
}

#[test]
#[cfg(target_os = "linux")]
fn real_files_are_understood() {
    let host = Host::default();
    assert!(host.resident_bytes() > Some(0) && host.cores() > Some(0.0) && host.cpu_time().is_some());
}
