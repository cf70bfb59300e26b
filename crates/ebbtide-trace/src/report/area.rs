//! Memory over time, stacked as live, pending and cached.

use super::axis::{Axis, Drawing, legend, probe, rule, text};
use crate::Sample;
use crate::units::{Bytes, Count};

const LEFT: f64 = 58.0;
const TOP: f64 = 32.0;
pub(super) const ALLOCATIONS: &str = "allocations so far";

pub(super) struct Area<'a> {
    pub samples: &'a [Sample],
    /// The names of the three layers, from the bottom up.
    pub layers: [&'a str; 3],
    pub x_label: &'a str,
    pub y_label: &'a str,
    /// A line to draw on top: its name, and its bytes at each sample.
    pub line: Option<(&'a str, &'a [u64])>,
    pub width: f64,
}

impl Area<'_> {
    pub fn draw(&self) -> Drawing {
        let (width, height) = (self.width - LEFT - 24.0, (self.width * 0.36).min(250.0));
        let bottom = TOP + height;
        let line = self.line.map_or(&[][..], |(_, bytes)| bytes);
        let most =
            self.samples.iter().map(Sample::reserved_bytes).chain(line.iter().copied()).max();
        let up = Axis::bytes(self.y_label, most.unwrap_or(0) as f64);
        // The last sample gets a stretch as long as the one before it.
        let end = match self.samples {
            [.., before, last] => 2.0 * last.at - before.at,
            _ => 1.0,
        };
        let along = Axis::tight(self.x_label, end);
        let starts = self.samples.iter().map(|sample| sample.at).chain([end]);
        let edges: Vec<f64> = starts.map(|at| LEFT + along.share(at) * width).collect();
        let steps = |bytes: &mut dyn Iterator<Item = u64>| -> String {
            let step = |(bytes, right): (u64, &f64)| {
                format!("V{:.1}H{right:.1}", bottom - up.share(bytes as f64) * height)
            };
            bytes.zip(&edges[1..]).map(step).collect()
        };

        let mut key: Vec<_> = self.layers.into_iter().zip(["live", "pending", "cached"]).collect();
        key.extend(self.line.map(|(name, _)| (name, "good")));
        let mut svg = legend(LEFT, &key);
        for (share, tick) in up.ticks() {
            let y = bottom - share * height;
            svg += &rule(LEFT, y, LEFT + width, y);
            svg += &text(LEFT - 8.0, y + 4.0, "end", "faint", &tick);
        }
        for (share, tick) in along.ticks() {
            let x = LEFT + share * width;
            svg += &rule(x, bottom, x, bottom + 4.0);
            svg += &text(x, bottom + 18.0, "middle", "faint", &tick);
        }
        svg += &text(LEFT + width / 2.0, bottom + 37.0, "middle", "faint", &along.label);
        svg += &format!(
            r#"<g transform="rotate(-90)">{}</g>"#,
            text(-TOP - height / 2.0, 12.0, "middle", "faint", &up.label)
        );

        // Drawn from the top layer down, each filled to the axis, so that no seams show.

        let tops: [fn(&Sample) -> u64; 3] =
            [Sample::reserved_bytes, Sample::occupied_bytes, |sample| sample.live_bytes];
        for (class, top) in ["cached", "pending", "live"].into_iter().zip(tops) {
            let outline = steps(&mut self.samples.iter().map(top));
            svg += &format!(
                r#"<path class="{class}" shape-rendering="crispEdges" d="M{:.1} {bottom:.1}{outline}V{bottom:.1}Z"/>"#,
                edges[0]
            );
        }
        if !line.is_empty() {
            svg += &format!(
                r#"<path class="line" d="M{:.1} {bottom:.1}{}"/>"#,
                edges[0],
                steps(&mut line.iter().copied())
            );
        }
        for (index, edge) in edges.windows(2).enumerate() {
            svg += &probe(edge[0], TOP, (edge[1] - edge[0]).max(0.0), height, &self.tip(index));
        }
        Drawing {
            width: self.width,
            height: bottom + 43.0,
            description: format!("{} by {}", up.label, along.label),
            elements: svg,
        }
    }

    fn tip(&self, index: usize) -> String {
        let sample = &self.samples[index];
        let at = if sample.at.fract() == 0.0 {
            Count(sample.at as u64).to_string()
        } else {
            format!("{:.3}", sample.at)
        };
        let layers = self.layers.into_iter().zip([
            sample.live_bytes,
            sample.pending_bytes,
            sample.cached_bytes,
        ]);
        let line = self.line.and_then(|(name, bytes)| Some((name, *bytes.get(index)?)));
        let rows = layers.chain([("total", sample.reserved_bytes())]).chain(line);
        rows.fold(format!("{}: {at}", self.x_label), |tip, (name, bytes)| {
            format!("{tip}\n{name}: {}", Bytes(bytes))
        })
    }
}
