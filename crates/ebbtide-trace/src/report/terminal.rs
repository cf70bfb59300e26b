//! Layout for reports in a terminal.

const LINE_WIDTH: usize = 96;
const BAR_WIDTH: f64 = 40.0;

/// A bar for a share from 0 to 1.
pub(super) fn bar(share: f64) -> String {
    "█".repeat((share.clamp(0.0, 1.0) * BAR_WIDTH).round() as usize)
}

/// `text` after `prefix`, with later lines indented to match, and a final newline.
pub(super) fn wrapped(prefix: &str, text: &str) -> String {
    let (mut lines, mut line) = (String::new(), String::from(prefix));
    for word in text.split_whitespace() {
        if line.len() > prefix.len() && line.len() + word.len() > LINE_WIDTH {
            lines = lines + line.trim_end() + "\n";
            line = " ".repeat(prefix.len());
        }
        line = line + word + " ";
    }
    lines + line.trim_end() + "\n"
}
