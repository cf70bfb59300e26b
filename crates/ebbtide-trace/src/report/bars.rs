//! Horizontal bars, each of one or more parts.

use super::axis::{Axis, CHARACTER_WIDTH, Drawing, legend, probe, rectangle, rule, text};

const ROW_HEIGHT: f64 = 30.0;
const LONGEST_LABEL: usize = 32;

pub(super) struct Bar {
    pub label: String,
    /// Each part's colour and value.
    pub parts: Vec<(&'static str, f64)>,
    /// Written after the bar.
    pub note: String,
    pub tip: String,
}

impl Bar {
    pub fn longest(bars: &[Bar]) -> f64 {
        bars.iter().map(|bar| bar.parts.iter().map(|&(_, value)| value).sum()).fold(0.0, f64::max)
    }
}

pub(super) fn draw(bars: &[Bar], axis: &Axis, key: &[(&str, &str)]) -> Drawing {
    let room = |text: fn(&Bar) -> &String| {
        let longest = bars.iter().map(|bar| shortened(text(bar)).chars().count()).max();
        16.0 + CHARACTER_WIDTH * longest.unwrap_or(0) as f64
    };
    let (left, top) = (room(|bar| &bar.label), if key.is_empty() { 4.0 } else { 28.0 });
    let width = Drawing::WIDE - left - room(|bar| &bar.note);
    let bottom = top + ROW_HEIGHT * bars.len() as f64;

    let mut svg = legend(left, key);
    for (share, tick) in axis.ticks() {
        let x = left + share * width;
        svg += &rule(x, top, x, bottom);
        svg += &text(x, bottom + 16.0, "middle", "faint", &tick);
    }
    svg += &text(left + width / 2.0, bottom + 36.0, "middle", "faint", &axis.label);
    for (row, bar) in bars.iter().enumerate() {
        let (mut x, y) = (left, top + ROW_HEIGHT * row as f64);
        svg += &text(left - 10.0, y + 19.5, "end", "", &shortened(&bar.label));
        for &(class, value) in bar.parts.iter().filter(|&&(_, value)| value > 0.0) {
            let length = axis.share(value) * width;
            svg += &rectangle(x, y + 5.0, length.max(1.0), ROW_HEIGHT - 10.0, class);
            x += length;
        }
        svg += &text(x + 8.0, y + 19.5, "start", "", &shortened(&bar.note));
        svg += &probe(0.0, y, Drawing::WIDE, ROW_HEIGHT, &bar.tip);
    }
    Drawing {
        width: Drawing::WIDE,
        height: bottom + 42.0,
        description: axis.label.clone(),
        elements: svg,
    }
}

fn shortened(label: &str) -> String {
    match label.chars().nth(LONGEST_LABEL) {
        Some(_) => label.chars().take(LONGEST_LABEL - 1).chain(['…']).collect(),
        None => label.into(),
    }
}
