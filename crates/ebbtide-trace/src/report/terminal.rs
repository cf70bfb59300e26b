//! Layout for reports in a terminal.

use textwrap::{Options, WordSplitter};

const LINE_WIDTH: usize = 96;
const BAR_WIDTH: f64 = 40.0;

/// A bar for a share from 0 to 1.
pub(super) fn bar(share: f64) -> String {
    "█".repeat((share.clamp(0.0, 1.0) * BAR_WIDTH).round() as usize)
}

/// `text` after `prefix`, with later lines indented to match, and a final newline.
pub(super) fn wrapped(prefix: &str, text: &str) -> String {
    let indent = " ".repeat(prefix.len());
    let options = Options::new(LINE_WIDTH).initial_indent(prefix).subsequent_indent(&indent);
    // Paths and settings stay whole, so that they can be copied.
    let options = options.break_words(false).word_splitter(WordSplitter::NoHyphenation);
    textwrap::fill(text, options) + "\n"
}

/// A paragraph for each warning.
pub(super) fn warnings(warnings: &[String]) -> String {
    warnings.iter().map(|warning| wrapped("Warning: ", warning) + "\n").collect()
}
