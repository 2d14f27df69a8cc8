//! The runs of a stampede side by side, as SVG.

use super::stampede::{CONNECTION_LIMIT, Run, Second};

const WIDTH: f64 = 380.0;
const HEIGHT: f64 = 110.0;
const LEFT: f64 = 60.0;
const ABOVE: f64 = 45.0;

/// One measure, drawn for every run on the same scale.
struct Row {
    title: &'static str,
    value: fn(&Second) -> f64,
    ticks: Vec<f64>,
    logarithmic: bool,
}

impl Row {
    fn y(&self, value: f64) -> f64 {
        let scale = |value: f64| if self.logarithmic { value.max(1.0).ln() } else { value };
        HEIGHT * (1.0 - (scale(value) / scale(self.ticks.last().copied().unwrap_or(1.0))).min(1.0))
    }

    fn panel(&self, run: &Run, longest: usize) -> String {
        let mut svg = format!(r#"<text y="-8">{}</text>"#, self.title);
        for (tick, y) in self.ticks.iter().map(|tick| (tick, self.y(*tick))) {
            svg += &format!(r##"<path d="M0 {y:.0}h{WIDTH}" stroke="#ddd"/>"##);
            svg += &format!(r#"<text x="-6" y="{:.0}" text-anchor="end">{tick}</text>"#, y + 4.0);
        }
        let point = |(n, second): (usize, &Second)| {
            format!("{:.1},{:.1} ", WIDTH * n as f64 / longest as f64, self.y((self.value)(second)))
        };
        let points = String::from_iter(run.seconds.iter().enumerate().map(point));
        let colour = if run.governed { "#1565c0" } else { "#c62828" };
        svg + &format!(
            r#"<polyline points="{}" fill="none" stroke="{colour}" stroke-width="1.5"/>"#,
            points.trim_end()
        )
    }
}

pub(super) fn svg(runs: &[Run], timers: usize) -> String {
    let halves = |most: usize| vec![0.0, (most / 2) as f64, most as f64];
    let row = |title, value, ticks, logarithmic| Row { title, value, ticks, logarithmic };
    let rows = [
        row(
            "slowest live workflow of each second, ms",
            |s| s.slowest_ms,
            vec![1.0, 10.0, 100.0, 1e3, 1e4, 1e5],
            true,
        ),
        row("overdue workflows", |s| s.backlog as f64, halves(timers), false),
        row("connections", |s| s.connections as f64, halves(CONNECTION_LIMIT), false),
    ];
    let (width, height) =
        ((LEFT + WIDTH) * runs.len() as f64 + 20.0, (ABOVE + HEIGHT) * rows.len() as f64 + 50.0);
    let mut svg = format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="12">
<rect width="100%" height="100%" fill="#fff"/>
"##
    );
    for (column, run) in runs.iter().enumerate() {
        let (x, longest) =
            (LEFT + (LEFT + WIDTH) * column as f64, run.seconds.len().saturating_sub(1).max(1));
        let (state, refused) = (if run.governed { "on" } else { "off" }, run.refused_connections);
        let title = format!("Governor {state}: p99 {:.0} ms, {refused} refused", run.p99_ms);
        svg += &format!("<text x=\"{x}\" y=\"20\" font-weight=\"bold\">{title}</text>\n");
        for (n, row) in rows.iter().enumerate() {
            let y = 10.0 + ABOVE + (ABOVE + HEIGHT) * n as f64;
            svg += &format!("<g transform=\"translate({x} {y})\">{}</g>\n", row.panel(run, longest));
        }
        for (x, anchor, label) in [(x, "start", 0), (x + WIDTH, "end", longest)] {
            svg += &format!(
                "<text x=\"{x}\" y=\"{}\" text-anchor=\"{anchor}\">{label} s</text>\n",
                height - 22.0
            );
        }
    }
    svg + "</svg>\n"
}
