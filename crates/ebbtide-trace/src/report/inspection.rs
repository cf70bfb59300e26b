//! An [`Inspection`] as a page and as text.

use std::fmt;

use super::area::{ALLOCATIONS, Area};
use super::axis::{Axis, Drawing};
use super::bars::{self, Bar};
use super::markup::{Text, card, page, section, table, tiles, warnings, with_code};
use super::terminal::{self, bar, wrapped};
use crate::units::{Bytes, Count, counted};
use crate::{DeviceUsage, Finding, Growth, Inspection};

const SITES_IN_TEXT: usize = 8;

impl Inspection {
    /// The report as one HTML page. `title` usually names the file.
    pub fn html(&self, title: &str) -> String {
        let mut body = tiles(&[
            (Bytes(self.peak_live_bytes).to_string(), "peak in use"),
            (Bytes(self.peak_withheld_bytes).to_string(), "peak freed but withheld"),
            (
                Bytes(self.peak_reserved_bytes).to_string(),
                &format!("peak reserved by {}", self.producer),
            ),
        ]);
        body += &warnings(&self.warnings);
        body += &section("Findings", "");
        body.extend(self.findings.iter().map(|finding| self.finding_card(finding)));
        if self.findings.is_empty() {
            body += &card("healthy", self.no_findings());
        }
        if let Some(growth) = &self.growth {
            body += &section("What grew", &growth_summary(growth));
            let rows = growth.sites.iter().map(|site| {
                [
                    site.site.clone(),
                    Bytes(site.bytes).to_string(),
                    Count(site.before_blocks).to_string(),
                    Count(site.after_blocks).to_string(),
                ]
            });
            if !growth.sites.is_empty() {
                body += &table(["Site", "Growth", "Blocks before", "Blocks after"], rows);
            }
        }
        body.extend(self.devices.iter().map(device_sections));
        page("inspect", title, &body)
    }

    fn no_findings(&self) -> &'static str {
        match self.warnings.is_empty() {
            true => "No findings: nothing here looks wrong.",
            false => "No findings.",
        }
    }

    fn finding_heading(&self, finding: &Finding) -> String {
        match self.devices.len() {
            1 => finding.kind.name().into(),
            _ => format!("{} on device {}", finding.kind.name(), finding.device),
        }
    }

    fn finding_card(&self, finding: &Finding) -> String {
        let mut markup = format!(
            "<div class=\"kind\">{}</div><h3>{}</h3><p>At <code>{}</code></p><ul>{}</ul><p><b>Cure.</b> {}</p>",
            self.finding_heading(finding),
            Text(&finding.summary),
            Text(&finding.site),
            finding
                .evidence
                .iter()
                .map(|line| format!("<li>{}</li>", Text(line)))
                .collect::<String>(),
            with_code(&finding.cure),
        );
        if !finding.stack.is_empty() {
            let frames: String = finding
                .stack
                .iter()
                .map(|frame| format!("<li><code>{}</code></li>", Text(frame)))
                .collect();
            markup += &format!(
                "<details><summary>Stack, innermost first</summary><ol>{frames}</ol></details>"
            );
        }
        card("warning", &markup)
    }
}

fn device_sections(device: &DeviceUsage) -> String {
    let ordinal = device.device;
    let mut body =
        section(&format!("Device {ordinal}: where the peak went"), &history_summary(device));
    let bars = device.peak.parts().map(|(name, class, bytes)| {
        let note = format!("{}, {:.0}%", Bytes(bytes), percent(bytes, device));
        Bar {
            label: name.into(),
            parts: vec![(class, bytes as f64)],
            note,
            tip: format!("{name}: {} bytes", Count(bytes)),
        }
    });
    let axis = Axis::bytes("memory at the peak", Bar::longest(&bars));
    body += &card("scroll", &bars::draw(&bars, &axis, &[]).inline());
    if device.events > 0 {
        let area = Area {
            samples: &device.timeline,
            layers: ["in use", "freed but withheld", "cached or fragmented"],
            x_label: ALLOCATIONS,
            y_label: "memory",
            line: None,
            width: Drawing::WIDE,
        };
        body += &section(&format!("Device {ordinal}: memory over time"), "");
        body += &card("scroll", &area.draw().inline());
    }
    body += &section(
        &format!("Device {ordinal}: call sites"),
        "Ranked by their bytes at the peak, in use or withheld.",
    );
    let rows = device.sites.iter().map(|site| {
        [
            site.site.clone(),
            Bytes(site.bytes_at_peak).to_string(),
            Count(site.blocks_at_peak).to_string(),
            Bytes(site.bytes_at_end).to_string(),
            Count(site.allocations).to_string(),
        ]
    });
    body + &table(["Site", "At the peak", "Blocks", "At the end", "Allocations"], rows)
}

fn percent(bytes: u64, device: &DeviceUsage) -> f64 {
    100.0 * bytes as f64 / device.peak.reserved_bytes().max(1) as f64
}

fn history_summary(device: &DeviceUsage) -> String {
    let events = counted(device.events as usize, "event");
    match (device.events, device.older_blocks) {
        (0, _) => "It has no history.".into(),
        (_, 0) => format!("The history has {events}."),
        (_, older) => format!(
            "The history has {events}, and began after {} had been allocated.",
            counted(older as usize, "block")
        ),
    }
}

fn growth_summary(growth: &Growth) -> String {
    format!(
        "Blocks went from {} to {}, and reserved memory from {} to {}.{}",
        Bytes(growth.before_bytes),
        Bytes(growth.after_bytes),
        Bytes(growth.before_reserved_bytes),
        Bytes(growth.after_reserved_bytes),
        if growth.sites.is_empty() { " No site grew." } else { "" },
    )
}

impl fmt::Display for Inspection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.devices.is_empty() {
            writeln!(f, "The snapshot has no memory and no history.\n")?;
        }
        for device in &self.devices {
            let (reserved, live) =
                (Bytes(device.peak_reserved_bytes), Bytes(device.peak_live_bytes));
            writeln!(
                f,
                "Device {}: {} reserved {reserved} for at most {live} in use.",
                device.device, self.producer
            )?;
            writeln!(f, "{}\nAt the peak", wrapped("", &history_summary(device)))?;
            for (name, _, bytes) in device.peak.parts() {
                let share = percent(bytes, device);
                let row = format!(
                    "  {name:<19}{:>9} {share:>3.0}%  {}",
                    Bytes(bytes),
                    bar(share / 100.0)
                );
                writeln!(f, "{}", row.trim_end())?;
            }
            writeln!(f, "\nCall sites at the peak")?;
            for site in
                device.sites.iter().filter(|site| site.blocks_at_peak > 0).take(SITES_IN_TEXT)
            {
                writeln!(
                    f,
                    "  {:>9} {:>13}  {}",
                    Bytes(site.bytes_at_peak),
                    counted(site.blocks_at_peak as usize, "block"),
                    site.site
                )?;
            }
            writeln!(f)?;
        }
        if let Some(growth) = &self.growth {
            write!(f, "What grew\n{}", wrapped("  ", &growth_summary(growth)))?;
            for site in growth.sites.iter().take(SITES_IN_TEXT) {
                let blocks =
                    format!("{} to {} blocks", Count(site.before_blocks), Count(site.after_blocks));
                writeln!(f, "  {:>9} {blocks:>19}  {}", Bytes(site.bytes), site.site)?;
            }
            writeln!(f)?;
        }
        f.write_str(&terminal::warnings(&self.warnings))?;
        match self.findings.len() {
            0 => writeln!(f, "{}", self.no_findings())?,
            count => writeln!(f, "{}", counted(count, "finding"))?,
        }
        for finding in &self.findings {
            writeln!(f, "\n{} at {}", self.finding_heading(finding), finding.site)?;
            f.write_str(&wrapped("  ", &finding.summary))?;
            finding.evidence.iter().try_for_each(|line| f.write_str(&wrapped("  - ", line)))?;
            f.write_str(&wrapped("  Cure: ", &finding.cure))?;
        }
        Ok(())
    }
}
