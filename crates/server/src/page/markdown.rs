//! From an answer's Markdown to HTML in which nothing can run or load.

use std::ops::Range;
use std::time::{Duration, Instant};

use pulldown_cmark::{Alignment, CodeBlockKind, Event, Options, Parser, Tag, TagEnd};

use super::{highlight, maths};
use crate::error::Result;

const MAX_NESTING: usize = 64;
/// The most that the parser takes for a byte of Markdown, and the sanitiser for a tag with its text.
const PARSER_BYTES: usize = 96;
const TAG_BYTES: usize = 256;
/// After so long, the rest of an answer's code and formulas are left as plain text.
const DECORATING_TIME: Duration = Duration::from_secs(2);

/// HTML in an answer is shown as text, and an image as a link to it. `reserve` is asked for memory before it is taken.
pub fn render(markdown: &str, mut reserve: impl FnMut(usize) -> Result<()>) -> Result<String> {
    reserve(PARSER_BYTES * markdown.len())?;
    let source = &maths::with_dollars(markdown);
    let options = Options::ENABLE_TABLES
        | Options::ENABLE_STRIKETHROUGH
        | Options::ENABLE_TASKLISTS
        | Options::ENABLE_MATH;
    let mut depth = 0;
    let events = Parser::new_ext(source, options).into_offset_iter().filter(|(event, _)| {
        // The sanitiser takes time in the square of the depth.
        depth += usize::from(matches!(event, Event::Start(_)));
        let is_kept = depth <= MAX_NESTING || !matches!(event, Event::Start(_) | Event::End(_));
        depth -= usize::from(matches!(event, Event::End(_)));
        is_kept
    });
    let mut rewriter = Rewriter {
        source,
        deadline: Instant::now() + DECORATING_TIME,
        code: None,
        alignments: Vec::new(),
        cells: 0,
    };
    let mut html = String::new();
    pulldown_cmark::html::push_html(
        &mut html,
        events.filter_map(|(event, place)| rewriter.rewrite(event, place)),
    );
    reserve(TAG_BYTES * html.matches('<').count())?;
    Ok(ammonia::Builder::default()
        .add_tags(maths::TAGS.iter().chain(&["input"]))
        .add_generic_attributes(maths::ATTRIBUTES.iter().chain(&["class"]))
        .add_tag_attributes("input", ["type", "checked", "disabled"])
        .set_tag_attribute_value("a", "target", "_blank")
        .clean(&html)
        .to_string())
}

/// Makes events safe, and writes the HTML for code, formulas and table cells.
struct Rewriter<'a> {
    source: &'a str,
    deadline: Instant,
    /// The language and the text so far of the block of code that is open.
    code: Option<(String, String)>,
    /// Those of the current table's columns.
    alignments: Vec<Alignment>,
    /// The cells of that table so far.
    cells: usize,
}

impl<'a> Rewriter<'a> {
    /// `place` is where the event is in the source.
    fn rewrite(&mut self, event: Event<'a>, place: Range<usize>) -> Option<Event<'a>> {
        Some(match event {
            Event::Start(Tag::CodeBlock(kind)) => {
                let info = if let CodeBlockKind::Fenced(info) = &kind { info } else { "" };
                let language =
                    info.chars().take_while(|&char| char.is_ascii_alphanumeric() || "+#-_".contains(char));
                self.code = Some((language.collect(), String::new()));
                return None;
            }
            Event::Text(text) if self.code.is_some() => {
                self.code.as_mut()?.1 += &text;
                return None;
            }
            Event::End(TagEnd::CodeBlock) => {
                let (language, code) = self.code.take()?;
                let html = highlight::to_html(&code, &language, self.deadline);
                Event::Html(format!("<pre><code class=\"language-{language}\">{html}</code></pre>").into())
            }
            Event::InlineMath(latex) => self.formula(&latex, false, place),
            Event::DisplayMath(latex) => self.formula(&latex, true, place),
            Event::Start(Tag::Table(alignments)) => {
                (self.alignments, self.cells) = (alignments.clone(), 0);
                Event::Start(Tag::Table(alignments))
            }
            Event::Start(Tag::TableCell) => Event::Html(self.open_cell().into()),
            Event::Html(text) | Event::InlineHtml(text) => Event::Text(text),
            Event::Start(Tag::HtmlBlock) => Event::Start(Tag::Paragraph),
            Event::End(TagEnd::HtmlBlock) => Event::End(TagEnd::Paragraph),
            Event::Start(Tag::Image { link_type, dest_url, title, id }) => {
                Event::Start(Tag::Link { link_type, dest_url, title, id })
            }
            Event::End(TagEnd::Image) => Event::End(TagEnd::Link),
            Event::SoftBreak => Event::HardBreak,
            other => other,
        })
    }

    /// What cannot be converted stays as it was written.
    fn formula(&self, latex: &str, is_block: bool, place: Range<usize>) -> Event<'a> {
        // In "$5-$10" and "$HOME/$USER" the second dollar starts a word, and ends no formula. In "$n$th" it does.
        let next_word = self.source[place.end..].split(|char: char| !char.is_ascii_alphanumeric()).next();
        let starts_word = !is_block && !matches!(next_word, Some("" | "th" | "st" | "s"));
        let mathml = (!starts_word && Instant::now() < self.deadline)
            .then(|| maths::to_mathml(latex, is_block))
            .flatten();
        mathml.map_or(Event::Text(self.source[place].into()), |mathml| Event::InlineHtml(mathml.into()))
    }

    /// The parser would align a cell by an inline style, which the page's policy forbids.
    fn open_cell(&mut self) -> String {
        let tag = if self.cells < self.alignments.len() { "th" } else { "td" };
        let alignment = self.alignments.get(self.cells % self.alignments.len().max(1));
        self.cells += 1;
        match alignment {
            Some(Alignment::Center) => format!("<{tag} class=\"centre\">"),
            Some(Alignment::Right) => format!("<{tag} class=\"right\">"),
            _ => format!("<{tag}>"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn render(markdown: &str) -> String {
        super::render(markdown, |_| Ok(())).unwrap()
    }

    #[test]
    fn markdown_is_rendered_and_nothing_in_it_can_run_or_load() {
        assert_eq!(render("**a** `<b>`"), "<p><strong>a</strong> <code>&lt;b&gt;</code></p>\n");
        let html = render(
            "<script>x</script>\n\n<img src=x onerror=y> [a](javascript:z) ![b](http://example.com/c.png)",
        );
        assert!(
            !["<script", "<img", "javascript:"].iter().any(|text| html.contains(text))
                && html.contains("&lt;script&gt;"),
            "{html}"
        );
        assert_eq!(render(&">".repeat(10_000)).matches("<blockquote>").count(), MAX_NESTING);
    }

    #[test]
    fn code_and_formulas_cannot_bring_html_in() {
        let html = render(
            "```html\"><b>\n<script>x</script>\n```\n\n```\n<i>\n```\n\n$\\text{<img src=x>}$ $\\href{javascript:x}{y}$",
        );
        assert!(!["<script", "<img", "<b>", "<i>", "href="].iter().any(|text| html.contains(text)), "{html}");
        assert!(html.contains("hl-tag") && html.contains("&lt;i&gt;"), "{html}");
    }

    #[test]
    fn formulas_are_found_in_either_spelling_and_prices_and_code_are_left() {
        for text in ["$x^2$", "$$x^2$$", r"\( x^2 \)", "\\[\nx^2\n\\]", r"\(x^2\)th", "$x^2$th"] {
            assert!(render(text).contains("<msup>"), "{text}");
        }
        for text in ["$5-$10", "$5 and $10", "$HOME/$USER", r"$\nonsense$"] {
            assert_eq!(render(text), format!("<p>{text}</p>\n"));
        }
        assert_eq!(render(r"`\(x\)`"), "<p><code>\\(x\\)</code></p>\n");
        assert!(render(&format!("${}x{}$", "{".repeat(2000), "}".repeat(2000))).contains('x'));
        assert!(render(&format!("${}x$", r"\sqrt".repeat(800))).contains('x'));
    }
}
