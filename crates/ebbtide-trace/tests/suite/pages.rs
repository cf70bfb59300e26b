//! The HTML pages and the standalone chart.

use std::process::Command;

use ebbtide_trace::report::{ComparedMode, Comparison};

use crate::job::{Job, training};
use crate::{MIB, fixture};

const MARKUP: &str = "\"'><img src=x onerror=document.title=6*7>&amp;\u{1b}[2J";

/// A leak, or with few steps, a warning.
fn growth_named_with_markup(steps: usize) -> Job {
    training(steps, |job, _| drop(job.alloc_many(MARKUP, 1, 256 * MIB)))
}

fn comparison(text: &str) -> Comparison {
    let (mut mode, mut failed) = (ComparedMode::default(), ComparedMode::default());
    mode.name = text.into();
    mode.description = text.into();
    mode.resident_bytes = 1024 * MIB;
    mode.peak_reserved_bytes = 1536 * MIB;
    mode.step_ms = Some(12.5);
    mode.timeline = fixture("record_stream").timeline();
    failed.failure = Some(text.into());
    failed.baseline = true;
    let mut comparison = Comparison::default();
    comparison.title = text.into();
    comparison.facts = vec![(text.into(), text.into())];
    comparison.notes = vec![text.into()];
    comparison.buffer_bytes = 256 * MIB;
    comparison.timeline_label = text.into();
    comparison.modes = vec![mode, failed];
    comparison
}

#[test]
fn names_stay_text_in_pages_charts_and_the_terminal() {
    let inspection = growth_named_with_markup(9).inspect();
    let warned = growth_named_with_markup(3).inspect();
    assert_eq!((inspection.findings.len(), warned.warnings.len()), (1, 1));
    for page in [
        inspection.html(MARKUP),
        warned.html(""),
        comparison(MARKUP).html(),
        comparison(MARKUP).peak_chart_svg(),
    ] {
        assert!(
            page.contains("&quot;&#x27;&gt;&lt;img")
                && !page.contains("<img")
                && !page.contains('\u{1b}')
        );
    }
    assert!(!inspection.to_string().contains('\u{1b}'));
}

#[test]
fn a_comparison_shows_peaks_above_resident_with_labelled_axes_and_fetches_nothing() {
    let page = comparison("inplace").html();
    for expected in [
        "512 MiB, 2.0 buffers",
        "peak reserved above resident (MiB)",
        "time for one step (ms)",
        "12.5 ms",
    ] {
        assert!(page.contains(expected), "{expected}");
    }
    assert!(!page.contains("http:") && !page.contains("https:") && !page.contains("src="));
    let mut simulated = Comparison::default();
    simulated.notes.push("Simulated".into());
    assert!(simulated.peak_chart_svg().contains("Simulated"));
    assert!(!Comparison::default().html().contains("NaN"));
}

/// Hovers over a chart, then reports what the browser made of the page.
const PROBE: &str = r#"<script>
document.querySelector(".probe").dispatchEvent(new PointerEvent("pointermove", { bubbles: true }));
const drawn = document.querySelector("path.live").getBoundingClientRect();
document.body.dataset.seen = [
  `tip=${!tip.hidden && tip.textContent.length > 0}`,
  `chart=${drawn.width > 100}`,
  `images=${document.images.length}`,
  `overflow=${document.documentElement.scrollWidth > innerWidth}`,
  getComputedStyle(document.body).backgroundColor,
].join(" ");
</script></body>"#;

#[test]
#[ignore = "needs Chromium"]
fn pages_work_in_headless_chromium_in_light_and_dark() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("page.html");
    for (page, scheme, background) in [
        (growth_named_with_markup(9).inspect().html(MARKUP), 1, "rgb(247, 248, 250)"),
        (comparison(MARKUP).html(), 0, "rgb(18, 22, 27)"),
    ] {
        std::fs::write(&path, page.replace("</body>", PROBE)).unwrap();
        let output = Command::new(std::env::var("CHROMIUM").unwrap_or("chromium".into()))
            .args([
                "--headless",
                "--no-sandbox",
                "--disable-gpu",
                "--disable-background-networking",
                "--dump-dom",
            ])
            .arg(format!("--blink-settings=preferredColorScheme={scheme}"))
            .arg(format!("--user-data-dir={}", folder.path().join("profile").display()))
            .arg(format!("file://{}", path.display()))
            .output()
            .expect("install chromium, or name it in CHROMIUM");
        let dom = String::from_utf8_lossy(&output.stdout);
        let seen = dom.split("data-seen=\"").nth(1).and_then(|rest| rest.split('"').next());
        let expected = format!("tip=true chart=true images=0 overflow=false {background}");
        assert_eq!(seen, Some(&*expected), "{}", String::from_utf8_lossy(&output.stderr));
    }
}
