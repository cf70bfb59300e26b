//! The pieces of a page. Every function here takes plain text and escapes it.

use std::fmt::{self, Write};

pub(super) const CHART_STYLE: &str = include_str!("chart.css");
const PAGE_STYLE: &str = include_str!("page.css");
const SCRIPT: &str = include_str!("page.js");
const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'";

/// Displays as text in HTML and SVG, inside an element or a quoted attribute.
pub(super) struct Text<T>(pub T);

impl<T: fmt::Display> fmt::Display for Text<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.to_string().chars().try_for_each(|character| match character {
            '&' => f.write_str("&amp;"),
            '<' => f.write_str("&lt;"),
            '>' => f.write_str("&gt;"),
            '"' => f.write_str("&quot;"),
            '\'' => f.write_str("&#39;"),
            '\n' => f.write_str("&#10;"),
            _ if character.is_control() => f.write_char(' '),
            _ => f.write_char(character),
        })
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
