//! The samplers that can be put in an order, and llama.cpp's names for them.

/// One entry of [`Sampling::samplers`](super::Sampling::samplers).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SamplerKind {
    /// The repeat, presence and frequency penalties.
    Penalties,
    /// "Don't repeat yourself": penalises tokens that would extend a repeated sequence.
    Dry,
    /// Keeps the logits within so many standard deviations of the highest.
    TopNSigma,
    /// Keeps a number of the likeliest tokens.
    TopK,
    /// Keeps the tokens whose surprise is closest to the entropy.
    TypicalP,
    /// Keeps the likeliest tokens, up to a total probability.
    TopP,
    /// Keeps the tokens that are not far less likely than the likeliest.
    MinP,
    /// "Exclude top choices": sometimes removes the likeliest tokens.
    Xtc,
    /// Divides the logits.
    Temperature,
    /// What editors ask for when they complete code. It takes the likeliest token that is left.
    Infill,
}

/// Each sampler's letter and names. The first name is the one that is reported.
const SPELLINGS: [(SamplerKind, char, &[&str]); 10] = [
    (SamplerKind::Penalties, 'e', &["penalties"]),
    (SamplerKind::Dry, 'd', &["dry"]),
    (SamplerKind::TopNSigma, 's', &["top_n_sigma"]),
    (SamplerKind::TopK, 'k', &["top_k"]),
    (SamplerKind::TypicalP, 'y', &["typ_p", "typical_p", "typical", "typ"]),
    (SamplerKind::TopP, 'p', &["top_p", "nucleus"]),
    (SamplerKind::MinP, 'm', &["min_p"]),
    (SamplerKind::Xtc, 'x', &["xtc"]),
    (SamplerKind::Temperature, 't', &["temperature", "temp"]),
    (SamplerKind::Infill, 'i', &["infill"]),
];

impl SamplerKind {
    /// llama.cpp's default order.
    pub const DEFAULT_ORDER: [Self; 9] = [
        Self::Penalties,
        Self::Dry,
        Self::TopNSigma,
        Self::TopK,
        Self::TypicalP,
        Self::TopP,
        Self::MinP,
        Self::Xtc,
        Self::Temperature,
    ];

    /// Looks up a name or an alias, such as `top_p`, `top-p` or `nucleus`.
    pub fn from_name(name: &str) -> Option<Self> {
        let name = name.replace('-', "_");
        SPELLINGS.iter().find(|(_, _, names)| names.contains(&name.as_str())).map(|&(kind, ..)| kind)
    }

    /// Looks up a letter of a sequence such as `edskypmxt`.
    pub fn from_letter(letter: char) -> Option<Self> {
        SPELLINGS.iter().find(|&&(_, known, _)| known == letter).map(|&(kind, ..)| kind)
    }

    /// Its name in llama-server's `samplers`.
    pub fn name(self) -> &'static str {
        let (_, _, names) = SPELLINGS.iter().find(|&&(kind, ..)| kind == self).expect("all are listed");
        names[0]
    }
}

/// The first mention of each sampler, in order.
pub fn distinct(listed: &[SamplerKind]) -> Vec<SamplerKind> {
    let mut kinds = Vec::new();
    for kind in listed {
        if !kinds.contains(kind) {
            kinds.push(*kind);
        }
    }
    kinds
}
