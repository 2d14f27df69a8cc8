use std::time::Duration;

use super::super::{Advice, Adviser, Scaling, Signs};
use super::*;

const TICK: Duration = Duration::from_secs(5);

struct Run {
    adviser: Adviser,
    signs: Signs,
}

impl Run {
    /// Four nodes whose load calls for neither more nor fewer.
    fn new(scaling: Scaling) -> Self {
        let signs = Signs {
            loads: vec![Some(65); 4],
            lines: Some(Lines::default()),
            handled_per_second: 100.0,
            store_latency: Duration::from_millis(2),
            ..Signs::default()
        };
        let mut run = Self { adviser: Adviser::new(scaling), signs };
        run.expect(5, 4, "steady");
        run
    }

    fn tick(&mut self) -> Advice {
        self.signs.at += TICK;
        self.adviser.advise(&self.signs)
    }

    #[track_caller]
    fn expect(&mut self, after_seconds: u64, nodes: usize, reason: &str) {
        let advice = (0..after_seconds / TICK.as_secs()).map(|_| self.tick()).last().unwrap();
        assert_eq!((advice.nodes, advice.reason.as_str()), (nodes, reason), "{}", advice.why);
    }

    fn fall_behind(&mut self) {
        (self.signs.backlog, self.signs.oldest) = (1_000_000, Duration::from_secs(600));
    }
}

#[test]
fn each_pressure_asks_for_more_once_it_has_lasted() {
    let check = |press: fn(&mut Run), nodes, reason| {
        let mut run = Run::new(Scaling::new());
        press(&mut run);
        run.expect(30, 4, "settling");
        run.expect(5, nodes, reason);
        run.expect(600, nodes, reason);
    };
    check(|run| run.signs.waiting_agents = 3, 5, "agents-waiting");
    check(|run| run.signs.loads.fill(Some(95)), 5, "high-load");
    check(Run::fall_behind, 8, "backlog");
}

#[test]
fn nodes_are_given_up_slowly_and_one_at_a_time() {
    let mut run = Run::new(Scaling::new().min_nodes(3));
    run.signs.loads.fill(Some(10));
    run.expect(300, 4, "settling");
    run.expect(5, 3, "spare-capacity");
    run.signs.loads.pop();
    run.expect(900, 3, "at-min");
}

#[test]
fn advice_stops_at_the_maximum() {
    let mut run = Run::new(Scaling::new().max_nodes(6));
    run.fall_behind();
    run.expect(60, 6, "at-max");
}

#[test]
fn advice_does_not_go_back_and_forth_while_load_hovers() {
    for_seeds(50, |dice| {
        let mut run = Run::new(Scaling::new());
        let (centre, mut last) = (40 + dice.below(50), 4);
        let mut changes = Vec::new();
        for _ in 0..1000 {
            run.signs.loads = vec![Some(((centre + dice.below(9)) * 4 / last) as u8); last];
            let nodes = run.tick().nodes;
            changes.extend((nodes != last).then_some(nodes > last));
            last = nodes;
        }
        assert!(changes.windows(2).all(|pair| pair[0] == pair[1]), "{changes:?}");
    });
}

#[test]
fn extra_node_of_a_rolling_deploy_does_not_become_advice() {
    let mut run = Run::new(Scaling::new());
    for _ in 0..10 {
        run.signs.loads.push(Some(65));
        run.expect(120, 4, "settling");
        run.signs.loads.pop();
        run.expect(5, 4, "steady");
    }
}

#[test]
fn one_stuck_message_asks_for_nothing() {
    let mut run = Run::new(Scaling::new());
    (run.signs.backlog, run.signs.oldest) = (1, Duration::from_secs(86_400));
    run.expect(900, 4, "steady");
}

#[test]
fn slow_store_gets_no_more_nodes_however_long_it_lasts() {
    let mut run = Run::new(Scaling::new());
    run.fall_behind();
    run.expect(60, 8, "backlog");
    run.signs.store_latency = Duration::from_millis(40);
    run.expect(5, 4, "store-slow");
    run.expect(7200, 4, "store-slow");
    run.signs.store_latency = Duration::from_millis(2);
    run.expect(90, 8, "backlog");
}

#[test]
fn nodes_that_brought_no_throughput_are_followed_by_no_more() {
    let mut run = Run::new(Scaling::new());
    run.fall_behind();
    run.expect(60, 8, "backlog");
    run.signs.loads = vec![Some(65); 8];
    run.signs.handled_per_second = 110.0;
    run.expect(7200, 8, "no-gain");
    run.signs.handled_per_second = 190.0;
    run.expect(60, 16, "backlog");
}

#[test]
fn cluster_that_follows_the_advice_settles_near_what_its_traffic_needs() {
    for_seeds(20, |dice| {
        let mut run = Run::new(Scaling::new());
        let arriving = 450 + 100 * dice.below(20) as u64;
        let (needed, mut nodes) = (arriving.div_ceil(100) as usize, 4);
        run.signs.lines = None;
        for tick in 0..2880 {
            let waiting = run.signs.backlog + arriving * TICK.as_secs();
            let handled = waiting.min(nodes as u64 * 100 * TICK.as_secs());
            run.signs.loads = vec![None; nodes];
            run.signs.backlog = waiting - handled;
            run.signs.oldest = Duration::from_secs(run.signs.backlog / arriving);
            run.signs.handled_per_second = handled as f64 / TICK.as_secs_f64();
            nodes = run.tick().nodes;
            let (lean, prompt) = (nodes <= needed * 3 / 2 + 1, run.signs.oldest.as_secs() <= 120);
            assert!(tick < 2160 || (lean && prompt), "{nodes} for {needed}, {:?} behind", run.signs.oldest);
        }
    });
}

#[test]
fn nonsense_gets_advice_of_at_least_one_node() {
    for_seeds(200, |dice| {
        let time = || [Duration::ZERO, TICK, Duration::MAX][dice.below(3)];
        let count = || [0, 3, usize::MAX][dice.below(3)];
        let mut adviser =
            Adviser::new(Scaling::new().min_nodes(count()).max_nodes(count()).backlog_age(time()));
        for _ in 0..50 {
            let signs = Signs {
                at: time(),
                loads: vec![dice.one_in(2).then_some(255); dice.below(3)],
                lines: dice.one_in(2).then_some(Lines { overload: 0, margin: 255, batch: 0 }),
                waiting_agents: count(),
                backlog: count() as u64,
                oldest: time(),
                handled_per_second: [0.0, -1.0, f64::NAN, f64::INFINITY, f64::MAX][dice.below(5)],
                store_latency: time(),
            };
            assert!(adviser.advise(&signs).nodes >= 1);
        }
    });
}

#[test]
fn scaling_reports_its_wiring_mistakes() {
    assert_eq!(Scaling::new().check(), [""; 0]);
    assert_eq!(Scaling::new().min_nodes(3).max_nodes(2).backlog_age(Duration::ZERO).check().len(), 2);
}

#[test]
fn advice_is_flat_json_that_other_builds_can_read() {
    let json = serde_json::to_string(&Run::new(Scaling::new()).tick()).unwrap();
    assert_eq!(json, r#"{"nodes":4,"current":4,"reason":"steady","why":"The nodes keep up."}"#);
    assert_eq!(serde_json::from_str::<Advice>(r#"{"nodes":2,"newer":true}"#).unwrap().nodes, 2);
}
