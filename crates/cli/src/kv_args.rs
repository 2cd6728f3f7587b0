//! The flags that say how keys and values are stored.

use clap::Args;
use shohin_backend::{KV_TYPES, KvType, KvTypes};

/// KV types of llama.cpp and its forks that are not implemented here, each with the type that is nearest in size.
const NEAREST: [(&str, KvType); 13] = [
    ("f32", KvType::F16),
    ("bf16", KvType::F16),
    ("q6_0", KvType::Kvarn6),
    ("q6_1", KvType::Kvarn6),
    ("q5_0", KvType::Kvarn5),
    ("q5_1", KvType::Kvarn5),
    ("q4_1", KvType::Q4_0),
    ("iq4_nl", KvType::Q4_0),
    ("q3_0", KvType::Kvarn3),
    ("q3_1", KvType::Kvarn3),
    ("q2_0", KvType::Kvarn2),
    ("q2_1", KvType::Kvarn2),
    ("pq2_0", KvType::Kvarn2),
];

#[derive(Args, Clone)]
pub struct KvArgs {
    /// [-ctk] How keys are stored: f16, q8_0, q4_0, or kvarn2, 3, 4, 5, 6 or 8 [default: f16]
    #[arg(long, alias = "ctk", value_name = "TYPE", value_parser = parse_type)]
    cache_type_k: Option<NamedType>,
    /// [-ctv] How values are stored
    #[arg(long, alias = "ctv", value_name = "TYPE", value_parser = parse_type)]
    cache_type_v: Option<NamedType>,
}

/// The name that the user gave, and the type that it maps to.
type NamedType = (&'static str, KvType);

fn parse_type(text: &str) -> Result<NamedType, String> {
    let own = KV_TYPES.map(|(kind, name, _)| (name, kind));
    let found = own.into_iter().chain(NEAREST).find(|(name, _)| name.eq_ignore_ascii_case(text));
    found.ok_or_else(|| format!("expected one of {}", own.map(|(name, _)| name).join(", ")))
}

impl KvArgs {
    /// The types to use. Warns if a type had to be replaced by the nearest one.
    pub fn types(&self) -> KvTypes {
        let [keys, values] =
            [("keys", self.cache_type_k), ("values", self.cache_type_v)].map(|(side, named)| {
                let Some((name, kind)) = named else { return KvType::F16 };
                if kind.to_string() != name {
                    log::warn!("there is no {name} KV cache, so {side} are stored as {kind}, the nearest");
                }
                kind
            });
        KvTypes { keys, values }
    }

    /// Returns these flags, with each unset one taken from `base`.
    pub fn with_defaults_from(self, base: &Self) -> Self {
        Self {
            cache_type_k: self.cache_type_k.or(base.cache_type_k),
            cache_type_v: self.cache_type_v.or(base.cache_type_v),
        }
    }
}
