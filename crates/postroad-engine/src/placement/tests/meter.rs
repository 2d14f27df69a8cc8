use std::sync::mpsc;
use std::time::{Duration, Instant};

use super::super::{Capacity, Meter};

const PERIOD: Duration = Duration::from_millis(1);

fn await_load(meter: &Meter, load: Option<u8>) {
    let deadline = Instant::now() + Duration::from_secs(30);
    while meter.load() != load {
        assert!(Instant::now() < deadline, "the load is {:?}, not {load:?}", meter.load());
        std::thread::sleep(PERIOD);
    }
}

#[test]
fn every_wiring_mistake_is_reported() {
    assert!(Capacity::new().check()[0].contains("no monitor"));
    assert_eq!(Capacity::new().queue_depth(0).overload(101).batch(0).check().len(), 3);
    assert_eq!(Capacity::new().queue_depth(1).margin(90).check().len(), 1);
    assert_eq!(Capacity::new().monitor(|| None).check(), [""; 0]);
}

#[test]
fn highest_reading_counts_and_nan_is_none() {
    let capacity = Capacity::new().monitor(|| Some(f64::NAN)).monitor(|| Some(41.6)).monitor(|| Some(-5.0));
    let meter = Meter::start(capacity.queue_depth(200), PERIOD);
    await_load(&meter, Some(42));
    meter.set_depth(u64::MAX);
    await_load(&meter, Some(100));
}

#[test]
fn queue_depth_alone_is_read_at_once() {
    let meter = Meter::start(Capacity::new().queue_depth(200), PERIOD);
    assert!(meter.wants_depth() && meter.load().is_none());
    meter.set_depth(50);
    assert_eq!(meter.load(), Some(25));
}

#[test]
fn blocked_monitor_leaves_no_reading_until_it_answers() {
    let (readings, next) = mpsc::channel();
    let meter = Meter::start(Capacity::new().monitor(move || next.recv().ok()), PERIOD);
    for load in [30, 60] {
        await_load(&meter, None);
        readings.send(f64::from(load)).unwrap();
        await_load(&meter, Some(load));
    }
}

#[test]
fn pause_of_the_process_leaves_the_reading_fresh() {
    let ((readings, next), (begins, begun)) = (mpsc::channel(), mpsc::channel());
    let monitor = move || begins.send(()).ok().and_then(|()| next.recv().ok());
    let meter = Meter::start(Capacity::new().monitor(monitor), PERIOD);
    readings.send(30.0).unwrap();
    assert_eq!(begun.iter().take(2).count(), 2);
    let now = Instant::now();
    let looks = [1, 2, 3, 4].map(|hours| meter.load_at(now + Duration::from_secs(3600 * hours)));
    assert_eq!((looks[0], looks[3]), (Some(30), None));
}

#[test]
fn thread_that_wakes_late_leaves_the_reading_fresh() {
    let hour = Duration::from_secs(3600);
    let meter = Meter::start(Capacity::new().monitor(|| Some(30.0)), hour);
    await_load(&meter, Some(30));
    let now = Instant::now();
    assert_eq!([1, 2, 3, 4, 5].map(|hours| meter.load_at(now + hour * hours)), [Some(30); 5]);
}

#[test]
fn monitor_that_panicked_is_read_again() {
    let mut first = true;
    let monitor = move || if std::mem::take(&mut first) { panic!("broken monitor") } else { Some(7.0) };
    await_load(&Meter::start(Capacity::new().monitor(monitor), PERIOD), Some(7));
}

#[test]
fn thread_ends_with_the_last_clone() {
    let (reads, read) = mpsc::channel();
    let meter =
        Meter::start(Capacity::new().monitor(move || reads.send(()).ok().map(|()| 1.0)), Duration::MAX);
    let clone = meter.clone();
    drop(meter);
    read.recv().unwrap();
    assert_eq!(read.try_recv(), Err(mpsc::TryRecvError::Empty));
    drop(clone);
    assert_eq!(read.recv_timeout(Duration::from_secs(30)), Err(mpsc::RecvTimeoutError::Disconnected));
}
