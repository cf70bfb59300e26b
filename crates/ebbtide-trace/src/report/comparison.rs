//! The page for a comparison of collective modes.

use super::area::{ALLOCATIONS, Area};
use super::axis::{Axis, Drawing};
use super::bars::{self, Bar};
use super::markup::{Text, card, facts, page, section, table};
use crate::units::{Bytes, Count};
use crate::{Sample, timeline};

/// What a comparison of collective modes measured.
///
/// ```
/// use ebbtide_trace::report::{ComparedMode, Comparison};
///
/// let mut mode = ComparedMode::default();
/// mode.name = "inplace".into();
/// mode.peak_reserved_bytes = 1 << 28;
/// let mut comparison = Comparison::default();
/// comparison.modes.push(mode);
/// assert!(comparison.html().contains("256 MiB"));
/// ```
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Comparison {
    /// One line that names the run, such as `llama-3.1-8b, 2 ranks, 32,768 tokens`.
    pub title: String,
    /// The run's shape and hardware, as label and value.
    pub facts: Vec<(String, String)>,
    /// Warnings to show at the top, such as that the ranks shared one GPU.
    pub notes: Vec<String>,
    /// The size of one all-reduce buffer, or 0 if peaks are not to be counted in buffers.
    pub buffer_bytes: u64,
    /// What [`Sample::at`] counts, with its unit. Empty means allocations.
    pub timeline_label: String,
    /// The modes, in the order to show them.
    pub modes: Vec<ComparedMode>,
}

/// One mode's result in a [`Comparison`].
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ComparedMode {
    /// Such as `inplace`.
    pub name: String,
    /// What the mode does, in one line.
    pub description: String,
    /// Whether it stands for another system.
    pub baseline: bool,
    /// Bytes live before the pass. Charts show what comes on top of this.
    pub resident_bytes: u64,
    /// The most bytes live at once, resident ones included.
    pub peak_live_bytes: u64,
    /// The most bytes reserved at once, resident ones included.
    pub peak_reserved_bytes: u64,
    /// Milliseconds for one step, if time was measured.
    pub step_ms: Option<f64>,
    /// The number of wrong values, if results were checked.
    pub wrong: Option<u64>,
    /// Why the mode did not finish, such as `out of memory`.
    pub failure: Option<String>,
    /// Memory over the run, resident bytes included. Empty if it was not recorded.
    pub timeline: Vec<Sample>,
}

const SAMPLES_IN_A_CARD: usize = 80;
const PEAK_HEADING: &str = "Peak memory by mode";

impl Comparison {
    /// The whole report, as one HTML page.
    pub fn html(&self) -> String {
        let mut body: String =
            self.notes.iter().map(|note| card("warning", &Text(note).to_string())).collect();
        body += &section(
            PEAK_HEADING,
            "Reserved on top of what was resident before the pass. Lower is better.",
        );
        body += &card("scroll", &self.peak_chart().inline());
        if self.modes.iter().any(|mode| !mode.timeline.is_empty()) {
            body += &section(
                "Memory over time",
                "On top of what was resident. Each chart has its own scale.",
            );
            let charts: String =
                self.modes.iter().filter_map(|mode| self.timeline_card(mode)).collect();
            body += &format!("<div class=\"grid\">{charts}</div>");
        }
        if self.modes.iter().any(|mode| mode.step_ms.is_some()) {
            body += &section("Step time", "Lower is better.");
            body += &card("scroll", &self.time_chart().inline());
        }
        body += &section("Figures", "Peaks here include the resident bytes.");
        let header = ["Mode", "Resident", "Peak live", "Peak reserved", "Step", "Wrong values"];
        body += &table(header, self.modes.iter().map(ComparedMode::row));
        body += &section("The run", "");
        body += &facts(&self.facts);
        page("compare", &self.title, &body)
    }

    /// The chart of peak memory by mode, as an SVG file that follows the reader's theme.
    pub fn peak_chart_svg(&self) -> String {
        self.peak_chart().standalone(PEAK_HEADING, &self.title, &self.notes)
    }

    fn peak_chart(&self) -> Drawing {
        let bar = |mode: &ComparedMode| {
            let extra = mode.peak_reserved_bytes.saturating_sub(mode.resident_bytes);
            let note = match self.buffer_bytes {
                0 => Bytes(extra).to_string(),
                buffer => format!("{}, {:.1} buffers", Bytes(extra), extra as f64 / buffer as f64),
            };
            mode.bar(extra as f64, note)
        };
        let bars: Vec<_> = self.modes.iter().map(bar).collect();
        bars::draw(&bars, &Axis::bytes("peak reserved above resident", Bar::longest(&bars)), &KEY)
    }

    fn time_chart(&self) -> Drawing {
        let bar = |mode: &ComparedMode| mode.bar(mode.step_ms.unwrap_or(0.0), mode.step());
        let bars: Vec<_> = self.modes.iter().map(bar).collect();
        bars::draw(&bars, &Axis::plain("time for one step (ms)", Bar::longest(&bars)), &KEY)
    }

    fn timeline_card(&self, mode: &ComparedMode) -> Option<String> {
        mode.timeline.first()?;
        let above_resident = |sample: &Sample| Sample {
            live_bytes: sample.live_bytes.saturating_sub(mode.resident_bytes),
            ..*sample
        };
        let area = Area {
            samples: &timeline::thin(&mode.timeline, SAMPLES_IN_A_CARD)
                .iter()
                .map(above_resident)
                .collect::<Vec<_>>(),
            layers: ["live", "pending", "cached"],
            x_label: if self.timeline_label.is_empty() {
                ALLOCATIONS
            } else {
                &self.timeline_label
            },
            y_label: "memory",
            line: None,
            width: Drawing::HALF,
        };
        let (name, chart, description) =
            (Text(&mode.name), area.draw().inline(), Text(&mode.description));
        Some(card("", &format!("<h3>{name}</h3>{chart}<p class=\"aside\">{description}</p>")))
    }
}

const KEY: [(&str, &str); 2] = [("ebbtide", "good"), ("baseline", "cached")];

impl ComparedMode {
    fn bar(&self, value: f64, note: String) -> Bar {
        let [_, resident, live, reserved, step, _] = self.row();
        let mut tip = format!(
            "{}\nresident: {resident}\npeak live: {live}\npeak reserved: {reserved}\nstep: {step}",
            self.name
        );
        for line in self.failure.iter().chain([&self.description]) {
            tip = format!("{tip}\n{line}");
        }
        Bar {
            label: self.name.clone(),
            parts: vec![(KEY[usize::from(self.baseline)].1, value)],
            note: self.failure.clone().unwrap_or(note),
            tip,
        }
    }

    fn step(&self) -> String {
        self.step_ms.map_or("not measured".into(), |ms| {
            format!("{ms:.*} ms", if ms < 10.0 { 3 } else { 1 })
        })
    }

    fn row(&self) -> [String; 6] {
        [
            self.failure
                .as_ref()
                .map_or(self.name.clone(), |failure| format!("{} ({failure})", self.name)),
            Bytes(self.resident_bytes).to_string(),
            Bytes(self.peak_live_bytes).to_string(),
            Bytes(self.peak_reserved_bytes).to_string(),
            self.step(),
            self.wrong.map_or("not checked".into(), |wrong| Count(wrong).to_string()),
        ]
    }
}
