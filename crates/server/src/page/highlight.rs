//! Syntax highlighting, as spans whose classes the page's style sheet colours.

use std::sync::LazyLock;
use std::time::Instant;

use syntect::html::{ClassStyle, ClassedHTMLGenerator};
use syntect::parsing::SyntaxSet;

/// Some grammars take time in the square of a line's length.
const MAX_LINE_BYTES: usize = 1000;
const MAX_SPAN_DEPTH: i32 = 128;

/// It takes a few megabytes, so it waits for the first block of code.
static SYNTAXES: LazyLock<SyntaxSet> = LazyLock::new(two_face::syntax::extra_newlines);

/// The code stays plain if its language is unknown, or if highlighting it would pass the `deadline`.
pub fn to_html(code: &str, language: &str, deadline: Instant) -> String {
    highlight(code, language, deadline).unwrap_or_else(|| ammonia::clean_text(code))
}

fn highlight(code: &str, language: &str, deadline: Instant) -> Option<String> {
    let token = match language {
        "" => return None,
        "shell" | "console" => "sh",
        "csharp" => "cs",
        "jsx" => "js",
        other => other,
    };
    let syntax = SYNTAXES.find_syntax_by_token(token)?;
    let mut html = ClassedHTMLGenerator::new_with_class_style(
        syntax,
        &SYNTAXES,
        ClassStyle::SpacedPrefixed { prefix: "hl-" },
    );
    for line in code.split_inclusive('\n') {
        if line.len() > MAX_LINE_BYTES || Instant::now() > deadline {
            return None;
        }
        html.parse_html_for_line_which_includes_newline(line).ok()?;
    }
    // Brackets that nest thousands deep become spans that do, on which the sanitiser is slow.
    let html = html.finalize();
    let mut depths = html.split('<').skip(1).scan(0, |depth, tag| {
        *depth += if tag.starts_with('/') { -1 } else { 1 };
        Some(*depth)
    });
    depths.all(|depth| depth < MAX_SPAN_DEPTH).then_some(html)
}
