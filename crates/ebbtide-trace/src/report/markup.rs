//! The pieces of a page. Every function here takes plain text and escapes it.

use std::fmt;

pub(super) const CHART_STYLE: &str = include_str!("chart.css");
const PAGE_STYLE: &str = include_str!("page.css");
const SCRIPT: &str = include_str!("page.js");
const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'";

/// Displays as text in HTML and SVG, inside an element or a quoted attribute.
pub(super) struct Text<T>(pub T);

impl<T: fmt::Display> fmt::Display for Text<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // XML, and so a standalone chart, may hold no control characters.
        let text = self.0.to_string().replace(|c: char| c.is_control() && c != '\n', " ");
        f.write_str(&html_escape::encode_quoted_attribute(&text))
    }
}

pub(super) fn page(command: &str, title: &str, body: &str) -> String {
    let title = Text(title);
    format!(
        r#"<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{POLICY}">
<title>ebbtide {command}: {title}</title>
<style>{CHART_STYLE}{PAGE_STYLE}</style>
</head>
<body>
<main>
<p class="command">ebbtide {command}</p>
<h1>{title}</h1>
{body}
</main>
<script>{SCRIPT}</script>
</body>
</html>
"#
    )
}

pub(super) fn section(heading: &str, aside: &str) -> String {
    format!("\n<h2>{}</h2><p class=\"aside\">{}</p>", Text(heading), Text(aside))
}

/// Wraps markup, not text.
pub(super) fn card(class: &str, markup: &str) -> String {
    format!("\n<div class=\"card {class}\">{markup}</div>")
}

/// Sets what stands between backticks as code.
pub(super) fn with_code(prose: &str) -> String {
    let piece = |(index, piece)| match index % 2 {
        0 => Text(piece).to_string(),
        _ => format!("<code>{}</code>", Text(piece)),
    };
    prose.split('`').enumerate().map(piece).collect()
}

pub(super) fn warnings(warnings: &[String]) -> String {
    let warning = |text: &String| card("warning", &format!("<b>Warning.</b> {}", with_code(text)));
    warnings.iter().map(warning).collect()
}

pub(super) fn tiles(tiles: &[(String, &str)]) -> String {
    let tile = |(value, label): &(String, &str)| {
        format!("<div class=\"tile\"><b>{}</b><span>{}</span></div>", Text(value), Text(label))
    };
    format!("<div class=\"tiles\">{}</div>", tiles.iter().map(tile).collect::<String>())
}

pub(super) fn table<const N: usize>(
    header: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> String {
    let header = header.map(|cell| format!("<th>{}</th>", Text(cell))).concat();
    let row = |cells: [String; N]| {
        format!("<tr>{}</tr>", cells.map(|cell| format!("<td>{}</td>", Text(cell))).concat())
    };
    card(
        "scroll",
        &format!("<table><tr>{header}</tr>{}</table>", rows.map(row).collect::<String>()),
    )
}

pub(super) fn facts<L: fmt::Display>(facts: &[(L, String)]) -> String {
    let fact =
        |(label, value): &(L, String)| format!("<dt>{}</dt><dd>{}</dd>", Text(label), Text(value));
    card("", &format!("<dl>{}</dl>", facts.iter().map(fact).collect::<String>()))
}
