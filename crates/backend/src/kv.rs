//! How keys and values are stored.
//!
//! For each head, a page holds two small matrices. A query's scores are a sum over the keys' channels, with a result
//! for each token; its output is a sum over the values' tokens, with a result for each channel. The summed axis is
//! called the *terms*, and the result axis the *lanes*. Each matrix is cut into *panels*, in which a number dequantises
//! to `(code * scale[term] + zero[term]) * scale[lane]`. The KV types differ only in the size of their panels, the
//! width of their codes, and which of those three factors they store.

use std::fmt;

use crate::PAGE_TOKENS;

/// The channels of one token that share a scale in `q8_0` and `q4_0`.
const BLOCK_CHANNELS: usize = 32;
/// The most channels in a KVarN tile.
const TILE_CHANNELS: usize = 128;

/// A type for the keys or the values of the KV cache. All but `F16` are Hadamard-rotated and then quantised.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum KvType {
    /// Half precision.
    #[default]
    F16,
    /// 8.5 bits a number. Each token is quantised separately.
    Q8_0,
    /// 4.5 bits a number. Each token is quantised separately.
    Q4_0,
    /// KVarN, which normalises and quantises a tile of 128 tokens together: about 2.4 bits a number.
    Kvarn2,
    /// KVarN at about 3.4 bits a number.
    Kvarn3,
    /// KVarN at about 4.4 bits a number.
    Kvarn4,
    /// KVarN at about 5.4 bits a number.
    Kvarn5,
    /// KVarN at about 6.4 bits a number.
    Kvarn6,
    /// KVarN at about 8.4 bits a number.
    Kvarn8,
}

/// Each type with its name, and the width of its codes.
pub const KV_TYPES: [(KvType, &str, usize); 9] = [
    (KvType::F16, "f16", 16),
    (KvType::Q8_0, "q8_0", 8),
    (KvType::Q4_0, "q4_0", 4),
    (KvType::Kvarn2, "kvarn2", 2),
    (KvType::Kvarn3, "kvarn3", 3),
    (KvType::Kvarn4, "kvarn4", 4),
    (KvType::Kvarn5, "kvarn5", 5),
    (KvType::Kvarn6, "kvarn6", 6),
    (KvType::Kvarn8, "kvarn8", 8),
];

impl KvType {
    const fn is_tiled(self) -> bool {
        !matches!(self, Self::F16 | Self::Q8_0 | Self::Q4_0)
    }
}

/// The name that `-ctk` and `-ctv` take.
impl fmt::Display for KvType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(KV_TYPES[*self as usize].1)
    }
}

/// Keys or values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KvSide {
    /// Keys, whose terms are channels and whose lanes are tokens.
    Keys,
    /// Values, whose terms are tokens and whose lanes are channels.
    Values,
}

/// The types of the KV cache.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct KvTypes {
    /// The type of the keys.
    pub keys: KvType,
    /// The type of the values.
    pub values: KvType,
}

impl KvTypes {
    /// The head sizes that can be quantised.
    pub const HEAD_SIZES: [usize; 3] = [64, 128, 256];

    /// The same type for keys and values.
    pub const fn both(kind: KvType) -> Self {
        Self { keys: kind, values: kind }
    }

    /// Whether a page can be encoded only once it is full. Until then it is [open](Self::open).
    pub const fn are_tiled(self) -> bool {
        self.keys.is_tiled() || self.values.is_tiled()
    }

    /// The types of a page that is still being written: f16 replaces any tiled type.
    pub fn open(self) -> Self {
        let open = |kind: KvType| if kind.is_tiled() { KvType::F16 } else { kind };
        Self { keys: open(self.keys), values: open(self.values) }
    }

    /// The types for a drafter whose target model uses `self`. Drafters write ahead and roll back, across tile
    /// boundaries too, so they never use tiled types.
    pub fn for_drafter(self, head_size: usize) -> Self {
        let is_quantised = self != Self::default() && Self::HEAD_SIZES.contains(&head_size);
        Self::both(if is_quantised { KvType::Q8_0 } else { KvType::F16 })
    }

    /// Whether this side is Hadamard-rotated before it is stored.
    pub fn rotates(self, side: KvSide) -> bool {
        self.of(side) != KvType::F16
    }

    /// The type of one side.
    pub const fn of(self, side: KvSide) -> KvType {
        match side {
            KvSide::Keys => self.keys,
            KvSide::Values => self.values,
        }
    }

    /// The panel layout of one head's keys or values.
    pub fn panels(self, side: KvSide, head_size: usize) -> Panels {
        let kind = self.of(side);
        let is_keys = side == KvSide::Keys;
        let (channels, scaling) = match kind {
            KvType::F16 => (head_size, Scaling::None),
            _ if kind.is_tiled() => (head_size.min(TILE_CHANNELS), Scaling::Both),
            _ => (BLOCK_CHANNELS, if is_keys { Scaling::Lanes } else { Scaling::Terms }),
        };
        let (terms, lanes) = if is_keys { (channels, PAGE_TOKENS) } else { (PAGE_TOKENS, channels) };
        Panels { side, count: head_size / channels, terms, lanes, bits: KV_TYPES[kind as usize].2, scaling }
    }
}

impl fmt::Display for KvTypes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.keys == self.values { self.keys.fmt(f) } else { write!(f, "{}/{}", self.keys, self.values) }
    }
}

/// Which f16 scales and zeros are stored with a panel's codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scaling {
    /// The codes are f16 numbers themselves.
    None,
    /// A scale for each lane. The middle code is zero.
    Lanes,
    /// A scale for each term. The middle code is zero.
    Terms,
    /// A scale and a zero for each term, and a scale for each lane.
    Both,
}

/// The panel layout of one head's keys or values in a page. Each panel holds a range of the channels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Panels {
    /// Whether the panels hold keys or values.
    pub side: KvSide,
    /// The number of panels.
    pub count: usize,
    /// The number of terms in a panel.
    pub terms: usize,
    /// The number of lanes in a panel.
    pub lanes: usize,
    /// The width of a code.
    pub bits: usize,
    /// The scales and zeros that follow the codes.
    pub scaling: Scaling,
}

impl Panels {
    /// The size of one panel's codes.
    pub const fn code_bytes(&self) -> usize {
        self.terms * self.lanes * self.bits / 8
    }

    /// How many term scales, term zeros and lane scales a panel has.
    pub const fn scale_counts(&self) -> [usize; 3] {
        match self.scaling {
            Scaling::None => [0, 0, 0],
            Scaling::Lanes => [0, 0, self.lanes],
            Scaling::Terms => [self.terms, 0, 0],
            Scaling::Both => [self.terms, self.terms, self.lanes],
        }
    }

    /// The size of one panel.
    pub const fn panel_bytes(&self) -> usize {
        let [scales, zeros, lane_scales] = self.scale_counts();
        self.code_bytes() + size_of::<u16>() * (scales + zeros + lane_scales)
    }

    /// The size of all the panels together.
    pub const fn bytes(&self) -> usize {
        self.count * self.panel_bytes()
    }

    /// The first term and the first lane of panel number `index`.
    pub const fn origin(&self, index: usize) -> (usize, usize) {
        match self.side {
            KvSide::Keys => (index * self.terms, 0),
            KvSide::Values => (0, index * self.lanes),
        }
    }
}
