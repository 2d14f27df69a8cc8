//! Says how many nodes there should be. Time is passed in.
//!
//! Each set of signs yields a wish. The advice follows only a wish that lasts: soon upwards, and slowly otherwise.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::plan::Lines;
use super::smooth;

const GROW_AFTER: Duration = Duration::from_secs(30);
const SHRINK_AFTER: Duration = Duration::from_secs(300);
/// Of the averages of throughput and of the store's latency.
const HALF_LIFE: Duration = Duration::from_secs(10);
/// Of the rise of the store's usual latency, which lets a database that has moved further away become the norm.
const USUAL_HALF_LIFE: Duration = Duration::from_secs(600);
/// The store is slow at this many times its usual latency, if that is also this many seconds more.
const SLOW_FACTOR: f64 = 3.0;
const SLOW_EXCESS: f64 = 0.005;
/// Added nodes helped if each brought this share of what one node handled before.
const MIN_GAIN: f64 = 0.25;
/// For so long after a backlog, the cluster keeps enough nodes to run at this share of the pace that they had then.
const PACE_MEMORY: Duration = Duration::from_secs(3600);
const PACE_SHARE: f64 = 0.8;

/// The bounds and the aim of the scaling advice.
///
/// ```
/// # use postroad_engine::placement::Scaling;
/// let scaling = Scaling::new().min_nodes(2).max_nodes(20).backlog_age(std::time::Duration::from_secs(30));
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Scaling {
    min_nodes: usize,
    max_nodes: usize,
    backlog_age: Duration,
}

impl Default for Scaling {
    fn default() -> Self {
        Self { min_nodes: 1, max_nodes: usize::MAX, backlog_age: Duration::from_secs(60) }
    }
}

impl Scaling {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// The fewest nodes to advise. The default is 1.
    pub fn min_nodes(self, min_nodes: usize) -> Self {
        Self { min_nodes, ..self }
    }

    /// The most nodes to advise. By default there is no bound.
    pub fn max_nodes(self, max_nodes: usize) -> Self {
        Self { max_nodes, ..self }
    }

    /// How long a message may wait before that calls for more nodes. The default is a minute.
    pub fn backlog_age(self, backlog_age: Duration) -> Self {
        Self { backlog_age, ..self }
    }

    /// Every wiring mistake.
    pub(crate) fn check(&self) -> Vec<String> {
        let Self { min_nodes: min, max_nodes: max, backlog_age } = *self;
        let mut mistakes = Vec::new();
        if !(1..=max).contains(&min) {
            mistakes.push(format!(
                "scaling's `min_nodes` must be at least 1 and at most `max_nodes`, but is {min}"
            ));
        }
        if backlog_age.is_zero() {
            mistakes.push("scaling's `backlog_age` must be above zero, but is 0s".into());
        }
        mistakes
    }

    fn bound(&self, nodes: usize) -> usize {
        nodes.max(self.min_nodes).min(self.max_nodes).max(1)
    }
}

/// What the leader sees of the cluster at one moment.
#[derive(Clone, Debug, Default)]
pub struct Signs {
    /// Monotonic time.
    pub at: Duration,
    /// One for each node.
    pub loads: Vec<Option<u8>>,
    pub lines: Option<Lines>,
    /// Agents that have no node for want of headroom.
    pub waiting_agents: usize,
    pub backlog: u64,
    pub oldest: Duration,
    pub handled_per_second: f64,
    /// The median round trip of a heartbeat, or zero if that is unknown.
    pub store_latency: Duration,
}

/// How many nodes there should be, and why. As JSON it is one flat object.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Advice {
    /// How many nodes there should be.
    pub nodes: usize,
    /// How many there are.
    pub current: usize,
    /// A stable code, such as `backlog` or `store-slow`.
    pub reason: String,
    /// A sentence for an operator.
    pub why: String,
}

/// What one set of signs calls for.
struct Wish {
    nodes: usize,
    reason: &'static str,
    why: String,
}

/// A wish that has differed from the advice, in one way, for a while.
#[derive(Clone, Copy, Debug)]
struct Trend {
    since: Duration,
    /// Whether it is for more nodes than advised, and the size of the cluster unless it is for more than that too.
    way: (bool, Option<usize>),
    /// The smallest change that was wished for in that time.
    nodes: usize,
}

/// Turns a series of [`Signs`] into [`Advice`].
#[derive(Debug, Default)]
pub struct Adviser {
    scaling: Scaling,
    advised: Option<usize>,
    trend: Option<Trend>,
    /// When the averages were last brought up to date.
    at: Option<Duration>,
    /// Messages a second.
    throughput: f64,
    /// The store's latency in seconds: lately, and usually.
    latency: Option<(f64, f64)>,
    /// The nodes and their throughput when more were last asked for, while that backlog lasts.
    trial: Option<(usize, f64)>,
    /// When the cluster was last behind, and what one node handled a second then.
    pace: Option<(Duration, f64)>,
}

impl Adviser {
    pub fn new(scaling: Scaling) -> Self {
        Self { scaling, ..Self::default() }
    }

    pub fn advise(&mut self, signs: &Signs) -> Advice {
        let current = signs.loads.len();
        self.observe(signs);
        let mut wish = self.wish(signs);
        let bounded = self.scaling.bound(wish.nodes);
        if bounded != wish.nodes {
            let (reason, bound) =
                if bounded > wish.nodes { ("at-min", "minimum") } else { ("at-max", "maximum") };
            wish =
                Wish { nodes: bounded, reason, why: format!("{}, but the {bound} is {bounded}", wish.why) };
        }

        let mut nodes = self.advised.unwrap_or(self.scaling.bound(current));
        if self.slow_store().is_some() {
            // Nodes that were asked for and have not come yet would only add to the database's load.
            nodes = nodes.min(self.scaling.bound(current));
        }
        if let Some(lasting) = self.lasting(wish.nodes, nodes, signs) {
            if lasting > nodes.max(current) && self.is_behind(signs) {
                self.trial = Some((current, self.throughput));
            }
            nodes = lasting;
        }
        self.advised = Some(nodes);
        let (reason, why) = match wish.nodes {
            wished if wished == nodes => (wish.reason, format!("{}.", wish.why)),
            wished => ("settling", format!("{}; the advice becomes {wished} if that lasts.", wish.why)),
        };
        Advice { nodes, current, reason: reason.into(), why }
    }

    fn observe(&mut self, signs: &Signs) {
        let elapsed = self.at.replace(signs.at).map_or(Duration::MAX, |at| signs.at.saturating_sub(at));
        if signs.handled_per_second.is_finite() {
            self.throughput = smooth(self.throughput, signs.handled_per_second.max(0.0), elapsed, HALF_LIFE);
        }
        let behind = self.is_behind(signs);
        if !signs.store_latency.is_zero() {
            let sample = signs.store_latency.as_secs_f64();
            let (lately, usual) = self.latency.unwrap_or((sample, sample));
            let lately = smooth(lately, sample, elapsed, HALF_LIFE);
            // Latency under a backlog must not become the norm, however long it lasts.
            let usual = if behind { usual } else { smooth(usual, lately, elapsed, USUAL_HALF_LIFE) };
            self.latency = Some((lately, usual.min(lately)));
        }
        if behind {
            self.pace = Some((signs.at, self.throughput / signs.loads.len().max(1) as f64));
        } else if self.is_calm(signs) {
            self.trial = None;
        }
    }

    fn wish(&self, signs: &Signs) -> Wish {
        let current = signs.loads.len();
        let wish = |nodes, reason, why: String| Wish { nodes, reason, why };
        let Some(more) = self.pressure(signs) else {
            return match self.can_spare_a_node(signs) {
                true => wish(current - 1, "spare-capacity", "Fewer nodes would keep up".into()),
                false => wish(current, "steady", "The nodes keep up".into()),
            };
        };
        if let Some((lately, usual)) = self.slow_store() {
            let (lately, usual) = (lately * 1e3, usual * 1e3);
            let why = format!(
                "The database is the bottleneck: it answers in {lately:.1} ms, not its usual {usual:.1}"
            );
            return wish(current, "store-slow", why);
        }
        match self.trial {
            Some((nodes, before))
                if current > nodes
                    && self.throughput
                        <= before * (1.0 + MIN_GAIN * (current - nodes) as f64 / nodes.max(1) as f64) =>
            {
                let why =
                    format!("Going from {nodes} to {current} nodes has brought little or no more throughput");
                wish(current, "no-gain", why)
            }
            _ => more,
        }
    }

    /// The highest call for more nodes.
    fn pressure(&self, signs: &Signs) -> Option<Wish> {
        let current = signs.loads.len();
        // At most twice as many, so that each step can be seen to help before the next.
        let times = |factor: f64| ((current as f64 * factor.min(2.0)).ceil() as usize).max(current + 1);
        let agents = (signs.waiting_agents > 0).then(|| Wish {
            nodes: current + 1,
            reason: "agents-waiting",
            why: format!("No node has headroom for {} of the agents", signs.waiting_agents),
        });
        let line = f64::from(signs.lines.unwrap_or_default().receive());
        let load = mean_load(signs).filter(|&load| load > line).map(|load| Wish {
            nodes: times(load / line),
            reason: "high-load",
            why: format!("The mean load is {load:.0}, and nodes receive agents only up to {line}"),
        });
        let backlog = self.is_behind(signs).then(|| Wish {
            // More nodes than messages cannot help.
            nodes: times(self.lateness(signs)).min(current.saturating_add(signs.backlog as usize)),
            reason: "backlog",
            why: format!(
                "The backlog of {} is {}s old and drains at {:.1} a second",
                signs.backlog,
                signs.oldest.as_secs(),
                self.throughput
            ),
        });
        [agents, load, backlog].into_iter().flatten().max_by_key(|wish| wish.nodes)
    }

    /// Whether one node fewer would be well clear of everything that calls for more.
    fn can_spare_a_node(&self, signs: &Signs) -> bool {
        let (current, lines) = (signs.loads.len() as f64, signs.lines.unwrap_or_default());
        let rest = current - 1.0;
        let load_line = f64::from(lines.receive().saturating_sub(lines.margin));
        let pace = self.pace.filter(|&(at, _)| signs.at.saturating_sub(at) < PACE_MEMORY);
        rest >= 1.0
            && self.is_calm(signs)
            && signs.loads.iter().flatten().all(|&load| load < lines.overload)
            && mean_load(signs).is_none_or(|load| load * current / rest <= load_line)
            && pace.is_none_or(|(_, pace)| self.throughput <= PACE_SHARE * pace * rest)
    }

    /// The number to advise from now on, if wishes have differed from the advice in one way for long enough.
    fn lasting(&mut self, wished: usize, advised: usize, signs: &Signs) -> Option<usize> {
        let trend = self.trend.take();
        if wished == advised {
            return None;
        }
        let (up, current) = (wished > advised, signs.loads.len());
        let grows = up && wished > current;
        // Any other trend starts over when a node comes or goes, so that a deploy's extra node does not become advice.
        let way = (up, (!grows).then_some(current));
        let mut trend =
            trend.filter(|trend| trend.way == way).unwrap_or(Trend { since: signs.at, way, nodes: wished });
        trend.nodes = if up { trend.nodes.min(wished) } else { trend.nodes.max(wished) };
        if signs.at.saturating_sub(trend.since) >= if grows { GROW_AFTER } else { SHRINK_AFTER } {
            return Some(trend.nodes);
        }
        self.trend = Some(trend);
        None
    }

    /// How long messages wait, as a multiple of the target. An old message counts only if the backlog is also slow to
    /// drain, since no number of nodes helps one that is stuck.
    fn lateness(&self, signs: &Signs) -> f64 {
        let to_drain = if signs.backlog == 0 { 0.0 } else { signs.backlog as f64 / self.throughput };
        signs.oldest.as_secs_f64().min(to_drain) / self.scaling.backlog_age.as_secs_f64()
    }

    fn is_behind(&self, signs: &Signs) -> bool {
        self.lateness(signs) > 1.0
    }

    fn is_calm(&self, signs: &Signs) -> bool {
        self.lateness(signs) <= 0.25
    }

    fn slow_store(&self) -> Option<(f64, f64)> {
        self.latency.filter(|&(lately, usual)| lately > (usual * SLOW_FACTOR).max(usual + SLOW_EXCESS))
    }
}

fn mean_load(signs: &Signs) -> Option<f64> {
    let known = signs.loads.iter().flatten().map(|&load| f64::from(load));
    let count = known.clone().count();
    (count > 0).then(|| known.sum::<f64>() / count as f64)
}
