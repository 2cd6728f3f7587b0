//! Formulas: from LaTeX to MathML, which browsers draw themselves.

use std::sync::LazyLock;
use std::thread;

use math_core::{LatexToMathML, MathCoreConfig, MathDisplay};
use pulldown_cmark::{Event, Parser, Tag};

/// The elements and the attributes of MathML that the sanitiser lets through.
pub const TAGS: [&str; 23] = [
    "math",
    "mi",
    "mn",
    "mo",
    "ms",
    "mtext",
    "mspace",
    "mrow",
    "mfrac",
    "msqrt",
    "mroot",
    "mstyle",
    "mpadded",
    "mphantom",
    "msub",
    "msup",
    "msubsup",
    "munder",
    "mover",
    "munderover",
    "mtable",
    "mtr",
    "mtd",
];
pub const ATTRIBUTES: [&str; 18] = [
    "display",
    "displaystyle",
    "scriptlevel",
    "mathvariant",
    "stretchy",
    "symmetric",
    "largeop",
    "movablelimits",
    "form",
    "lspace",
    "rspace",
    "minsize",
    "maxsize",
    "accent",
    "accentunder",
    "linethickness",
    "width",
    "columnspan",
];
const MAX_FORMULA_BYTES: usize = 4096;
/// The converter recurses once for each level of a formula, so it gets a stack on which the deepest fits.
const STACK_BYTES: usize = MAX_FORMULA_BYTES * (32 << 10);

static CONVERTER: LazyLock<LatexToMathML> =
    LazyLock::new(|| LatexToMathML::new(MathCoreConfig::default()).expect("it defines no macros"));

/// `None` if the formula is too long, or is not LaTeX that the converter knows.
pub fn to_mathml(latex: &str, is_block: bool) -> Option<String> {
    if latex.len() > MAX_FORMULA_BYTES {
        return None;
    }
    let display = if is_block { MathDisplay::Block } else { MathDisplay::Inline };
    let convert =
        || CONVERTER.convert_with_local_state(latex, display).ok().map(|converted| converted.mathml);
    thread::scope(|scope| {
        thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, convert).ok()?.join().ok()?
    })
}

/// Models write `\(x\)` and `\[x\]` as often as `$x$` and `$$x$$`, and the Markdown parser knows only the dollars.
pub fn with_dollars(markdown: &str) -> String {
    let is_code = |event: &Event<'_>| matches!(event, Event::Code(_) | Event::Start(Tag::CodeBlock(_)));
    let mut out = String::with_capacity(markdown.len());
    let mut done = 0;
    for (_, code) in Parser::new(markdown).into_offset_iter().filter(|(event, _)| is_code(event)) {
        let start = code.start.max(done);
        out += &respell(&markdown[done..start]);
        done = code.end.max(start);
        out += &markdown[start..done];
    }
    out + &respell(&markdown[done..])
}

fn respell(prose: &str) -> String {
    let between = |text: &str, [open, close]: [&str; 2], dollars: &str| {
        let (mut out, mut rest) = (String::new(), text);
        while let Some((before, after)) = rest.split_once(open)
            && let Some((latex, after)) = after.split_once(close)
        {
            // On one line, so that a line of the formula that starts with "-" or "=" is not taken for Markdown.
            let latex = Vec::from_iter(latex.split_whitespace()).join(" ");
            // An invisible word joiner keeps a letter that follows from making the dollars look like prices.
            let joiner =
                if after.starts_with(|char: char| char.is_ascii_alphanumeric()) { "\u{2060}" } else { "" };
            out.extend([before, dollars, &latex, dollars, joiner]);
            rest = after;
        }
        out + rest
    };
    between(&between(prose, [r"\[", r"\]"], "$$"), [r"\(", r"\)"], "$")
}
