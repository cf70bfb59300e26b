//! A [`Replay`] as a page and as text.

use std::fmt;

use super::area::{ALLOCATIONS, Area};
use super::axis::{Axis, Drawing};
use super::bars::{self, Bar};
use super::markup::{card, facts, page, section, tiles, warnings};
use super::terminal::{self, bar};
use crate::Replay;
use crate::units::{Bytes, Count};

impl Replay {
    /// The report as one HTML page. `title` usually names the file.
    pub fn html(&self, title: &str) -> String {
        let peaks = self.peaks();
        let mut body = warnings(&self.warnings);
        body += &tiles(
            &peaks.each_ref().map(|(name, _, bytes)| (Bytes(*bytes).to_string(), name.as_str())),
        );
        let bars = peaks.map(|(label, class, bytes)| Bar {
            tip: format!("{label}: {} bytes", Count(bytes)),
            label,
            parts: vec![(class, bytes as f64)],
            note: format!("{}, {}", Bytes(bytes), self.over_live(bytes)),
        });
        body += &section(
            "Peak memory",
            "The factor is the peak over the peak of live bytes, which no allocator can go below.",
        );
        body += &card(
            "scroll",
            &bars::draw(&bars, &Axis::bytes("peak memory", Bar::longest(&bars)), &[]).inline(),
        );
        let area = Area {
            samples: &self.recorded_timeline,
            layers: ["in use", "freed but withheld", &format!("cached by {}", self.recorded_by)],
            x_label: ALLOCATIONS,
            y_label: "memory",
            line: Some(("reserved in the replay", &self.reserved_timeline)),
            width: Drawing::WIDE,
        };
        body += &section(
            "Memory over time",
            "The areas are the recorded run. The line is what ebbtide reserves for the same requests in the first pass.",
        );
        body += &card("scroll", &area.draw().inline());
        body += &section("The run", "");
        body += &facts(&self.facts());
        page("replay", title, &body)
    }

    fn peaks(&self) -> [(String, &'static str, u64); 4] {
        [
            ("live".into(), "live", self.peak_live_bytes),
            (
                format!("{} reserved (recorded)", self.recorded_by),
                "cached",
                self.recorded_peak_reserved_bytes,
            ),
            ("ebbtide reserves (replayed)".into(), "good", self.peak_reserved_bytes),
            (
                format!("ebbtide after pass {}", self.passes),
                "good",
                self.settled_peak_reserved_bytes,
            ),
        ]
    }

    fn over_live(&self, bytes: u64) -> String {
        match self.peak_live_bytes {
            0 => "-".into(),
            live => format!("{:.3}×", bytes as f64 / live as f64),
        }
    }

    fn facts(&self) -> [(&'static str, String); 6] {
        let simulated = if self.backend == "sim" { ", without a driver's costs" } else { "" };
        let older = match self.older_blocks {
            0 => String::new(),
            older => format!(", {} of them older than the history", Count(older)),
        };
        [
            ("backend", format!("{} ({})", self.backend, self.device_name)),
            (
                "allocations",
                format!("{} on recorded device {}{older}", Count(self.allocations), self.device),
            ),
            ("pages moved", Count(self.pages_moved).to_string()),
            ("first pass", format!("{:.1} ms{simulated}", self.first_pass_ms)),
            ("last pass", format!("{:.0} ns for each allocation or free", self.ns_per_op)),
            (
                "driver calls",
                format!(
                    "{} in the last pass, counted by the page",
                    Count(self.last_pass_driver_calls)
                ),
            ),
        ]
    }
}

impl fmt::Display for Replay {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let peaks = self.peaks();
        let most = peaks.iter().map(|&(_, _, bytes)| bytes).max().unwrap_or(0).max(1);
        f.write_str(&terminal::warnings(&self.warnings))?;
        writeln!(f, "Peak memory")?;
        for (name, _, bytes) in peaks {
            let bar = bar(bytes as f64 / most as f64);
            writeln!(f, "  {name:<28}{:>9} {:>8}  {bar}", Bytes(bytes), self.over_live(bytes))?;
        }
        writeln!(f)?;
        self.facts().iter().try_for_each(|(label, value)| writeln!(f, "{label:<13}{value}"))
    }
}
