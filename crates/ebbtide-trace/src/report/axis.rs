//! Scales from zero to a round number, and the SVG elements that both kinds of chart share.

use super::markup::Text;
use super::terminal::wrapped;
use crate::units::{Bytes, Count};

/// A guess at a character's width, since text cannot be measured without a browser.
pub(super) const CHARACTER_WIDTH: f64 = 7.0;

pub(super) struct Axis {
    pub label: String,
    /// How many of the data's units make one of the label's.
    unit: f64,
    step: f64,
    end: f64,
}

impl Axis {
    pub fn bytes(what: &str, most: f64) -> Self {
        let (name, unit) = Bytes(most as u64).unit();
        Self::scaled(format!("{what} ({name})"), most.max(1.0), unit)
    }

    pub fn plain(label: &str, most: f64) -> Self {
        Self::scaled(label.into(), most, 1.0)
    }

    /// Ends at the data's last value, not at the next tick.
    pub fn tight(label: &str, most: f64) -> Self {
        let axis = Self::plain(label, most);
        Self { end: if most.is_normal() && most > 0.0 { most } else { axis.end }, ..axis }
    }

    fn scaled(label: String, most: f64, unit: f64) -> Self {
        let most = if most.is_normal() && most > 0.0 { most / unit } else { 1.0 };
        let power = 10f64.powf((most / 5.0).log10().floor());
        let step =
            [1.0, 2.0, 5.0].into_iter().find(|step| step * power * 6.0 >= most).unwrap_or(10.0)
                * power;
        Self { label, unit, step, end: (most / step).ceil() * step }
    }

    /// From 0 at the origin to 1 at the end.
    pub fn share(&self, value: f64) -> f64 {
        if value.is_finite() { (value / self.unit / self.end).clamp(0.0, 1.0) } else { 0.0 }
    }

    /// Each tick's share and text.
    pub fn ticks(&self) -> impl Iterator<Item = (f64, String)> {
        let decimals = (-self.step.log10().floor()).max(0.0) as usize;
        (0..=(self.end / self.step + 1e-9) as u32).map(move |tick| {
            let value = f64::from(tick) * self.step;
            let text = if decimals == 0 {
                Count(value as u64).to_string()
            } else {
                format!("{value:.decimals$}")
            };
            (value / self.end, text)
        })
    }
}

pub(super) fn text(x: f64, y: f64, anchor: &str, class: &str, content: &str) -> String {
    format!(
        r#"<text x="{x:.1}" y="{y:.1}" text-anchor="{anchor}" class="{class}">{}</text>"#,
        Text(content)
    )
}

pub(super) fn rule(x1: f64, y1: f64, x2: f64, y2: f64) -> String {
    format!(r#"<line x1="{x1:.1}" y1="{y1:.1}" x2="{x2:.1}" y2="{y2:.1}" class="rule"/>"#)
}

pub(super) fn rectangle(x: f64, y: f64, width: f64, height: f64, class: &str) -> String {
    format!(
        r#"<rect x="{x:.1}" y="{y:.1}" width="{width:.1}" height="{height:.1}" class="{class}"/>"#
    )
}

/// An invisible rectangle that shows `tip` under the pointer.
pub(super) fn probe(x: f64, y: f64, width: f64, height: f64, tip: &str) -> String {
    format!(
        r#"<rect x="{x:.1}" y="{y:.1}" width="{width:.1}" height="{height:.1}" class="probe" data-tip="{}"/>"#,
        Text(tip)
    )
}

/// A row of names, each beside its colour.
pub(super) fn legend(mut x: f64, entries: &[(&str, &str)]) -> String {
    let mut svg = String::new();
    for (name, class) in entries {
        svg += &rectangle(x, 5.0, 11.0, 11.0, class);
        svg += &text(x + 16.0, 15.0, "start", "faint", name);
        x += 32.0 + 0.9 * CHARACTER_WIDTH * name.chars().count() as f64;
    }
    svg
}

/// The contents of an SVG, and their size.
pub(super) struct Drawing {
    pub width: f64,
    pub height: f64,
    pub description: String,
    pub elements: String,
}

impl Drawing {
    pub const WIDE: f64 = 926.0;
    pub const HALF: f64 = 440.0;

    pub fn inline(&self) -> String {
        let Self { width, height, description, elements } = self;
        let class = if *width == Self::WIDE { "wide" } else { "half" };
        format!(
            r#"<svg viewBox="0 0 {width} {height}" class="{class}" role="img" aria-label="{}">{elements}</svg>"#,
            Text(description)
        )
    }

    /// A file of its own, on a backdrop so that it reads whatever the page behind it.
    pub fn standalone(&self, heading: &str, subheading: &str, notes: &[String]) -> String {
        let notes: String = notes.iter().map(|note| wrapped("", note)).collect();
        let footer = notes.lines().zip(0..).map(|(line, row)| {
            text(16.0, self.height + 82.0 + 16.0 * f64::from(row), "start", "faint", line)
        });
        let (width, height) =
            (self.width + 32.0, self.height + 80.0 + 16.0 * notes.lines().count() as f64);
        [
            &format!(r#"<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" role="img">"#),
            &format!("<title>{}</title>", Text(&self.description)),
            &format!("<style>{}.probe {{ fill: none; }}</style>", super::markup::CHART_STYLE),
            &format!(r#"<rect width="{width}" height="{height}" rx="8" class="backdrop"/>"#),
            &text(16.0, 28.0, "start", "heading", heading),
            &text(16.0, 47.0, "start", "faint", subheading),
            &format!(r#"<g transform="translate(16 62)">{}</g>"#, self.elements),
            &footer.collect::<String>(),
"</svg>\n",
        ]
        .join("\n")
    }
}
