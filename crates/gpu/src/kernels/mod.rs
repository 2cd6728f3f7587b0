//! The list of kernels, and the WGSL that each is made of.

use std::fmt::Write;
use std::sync::LazyLock;

use shohin_tiles::Layout;
use twox_hash::XxHash3_128;

/// The tokens that [`Kernel::FewRows`] can take at once.
pub const DECODE_BATCHES: [usize; 3] = [1, 4, 8];
/// The head sizes that [`Kernel::Delta`] is compiled for. Each variant also serves smaller heads.
pub const DELTA_HEADS: [usize; 3] = [32, 128, 256];
/// The largest attention head size.
pub const LARGEST_HEAD: usize = 256;
/// The largest block of a rotation.
pub const LARGEST_BLOCK: usize = 4096;
/// The most workgroups that share a row in [`Kernel::Rank`].
pub const MAX_RANK_SHARES: usize = 32;
/// The words that [`Kernel::Rank`] writes for each row.
pub const FOUND_WORDS: usize = 512;

macro_rules! wgsl {
    ($($name:literal),*) => { &[$(include_str!(concat!($name, ".wgsl"))),*] };
}

/// A kernel, with its compile-time settings. Its main file says what it does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[expect(missing_docs, reason = "see their files")]
pub enum Kernel {
    Count,
    Gather,
    Initialise,
    Prepare,
    Embed(Layout),
    FewRows(Layout, usize),
    ManyRows(Layout),
    TensorRows(Layout),
    /// As `FewRows`, with sums in floats.
    FewFloatRows(Layout, usize),
    /// As `ManyRows`, with sums in floats.
    ManyFloatRows(Layout),
    Rope,
    Store,
    Seal,
    Attend,
    Merge,
    ShortConvolution,
    Delta(usize),
    Convolve,
    LayerNorm,
    Add,
    AttendFully,
    Rank,
    Probe,
    TensorProbe,
}

impl Kernel {
    /// Every variant of every kernel.
    pub fn all() -> Vec<Self> {
        use Kernel::*;
        let mut all = vec![Gather, Initialise, Prepare, Rope, Store, Seal, Attend, Merge, ShortConvolution];
        all.extend([Count, Convolve, Rank, Probe, TensorProbe].into_iter().chain(DELTA_HEADS.map(Delta)));
        all.extend([LayerNorm, Add, AttendFully]);
        for layout in Layout::ALL.into_iter().filter(|&layout| layout != Layout::Trits) {
            all.extend([Embed(layout), ManyRows(layout)]);
            all.extend(DECODE_BATCHES.map(|tokens| FewRows(layout, tokens)));
            all.extend((!layout.is_float()).then_some(TensorRows(layout)));
            if can_sum_in_floats(layout) {
                all.extend(DECODE_BATCHES.map(|tokens| FewFloatRows(layout, tokens)));
                all.push(ManyFloatRows(layout));
            }
        }
        all
    }

    /// The kernels that CUDA runs. Every card that it supports has byte products, so none sums in floats.
    pub fn for_cuda() -> Vec<Self> {
        Self::all().into_iter().filter(|kernel| !kernel.sums_in_floats()).collect()
    }

    fn sums_in_floats(self) -> bool {
        matches!(self, Self::FewFloatRows(..) | Self::ManyFloatRows(_))
    }

    /// A hash of all the kernels' WGSL.
    pub(crate) fn version() -> u64 {
        static VERSION: LazyLock<u64> = LazyLock::new(|| {
            XxHash3_128::oneshot(String::from_iter(Kernel::all().into_iter().map(Kernel::source)).as_bytes())
                as u64
        });
        *VERSION
    }

    /// The entry point's name, such as `few_rows_ternary_4`.
    pub fn name(self) -> String {
        let mut name = String::new();
        for letter in format!("{self:?}").chars().filter(|letter| !"(,)".contains(*letter)) {
            let starts_word = letter.is_uppercase() || letter == ' ';
            name.extend((starts_word && !name.is_empty()).then_some('_'));
            name.extend(letter.is_alphanumeric().then(|| letter.to_ascii_lowercase()));
        }
        name
    }

    /// Whether it is worth running only on tensor cores.
    pub fn wants_tensor_cores(self) -> bool {
        matches!(self, Self::TensorRows(_) | Self::TensorProbe)
    }

    /// The threads in a workgroup.
    pub fn threads(self) -> usize {
        use Kernel::*;
        match self {
            Count => 1,
            Store | Merge | ShortConvolution => LARGEST_HEAD / 4,
            FewRows(..) | FewFloatRows(..) | ManyRows(_) | ManyFloatRows(_) | TensorRows(_) | Seal
            | Attend | AttendFully => 128,
            LayerNorm | Add => 256,
            Delta(head) => (2 * head).min(256),
            Gather | Initialise | Prepare | Embed(_) | Rope | Convolve | Rank | Probe | TensorProbe => 256,
        }
    }

    /// The kernel's complete WGSL source.
    pub fn source(self) -> String {
        let mut source = String::new();
        for (name, value) in self.constants() {
            writeln!(source, "const {name} = {value};").expect("a string takes any text");
        }
        source.extend(wgsl!["common/entry", "common/intrinsics"].iter().chain(self.files()).copied());
        source
    }

    fn files(self) -> &'static [&'static str] {
        match self {
            Self::Count => wgsl!["count"],
            Self::Gather => wgsl!["gather"],
            Self::Initialise => wgsl!["initialise"],
            Self::Prepare => wgsl!["common/sum", "common/hadamard", "product/prepare"],
            Self::Embed(_) => wgsl!["product/tiles", "product/embed"],
            Self::FewRows(..) | Self::FewFloatRows(..) => {
                wgsl!["product/tiles", "product/targets", "product/dots", "product/few_rows"]
            }
            Self::ManyRows(_) | Self::ManyFloatRows(_) => {
                wgsl![
                    "product/tiles",
                    "product/targets",
                    "product/dots",
                    "product/by_threads",
                    "product/many_rows"
                ]
            }
            Self::TensorRows(_) => wgsl![
                "common/warp_product",
                "product/tiles",
                "product/targets",
                "product/by_tensor_cores",
                "product/many_rows"
            ],
            Self::Rope => wgsl!["common/sum", "attention/rope"],
            Self::Store => wgsl!["common/hadamard", "attention/pages", "attention/codes", "attention/store"],
            Self::Seal => wgsl!["attention/pages", "attention/codes", "attention/seal"],
            Self::Attend => wgsl!["attention/pages", "attention/softmax", "attention/attend"],
            Self::Merge => wgsl!["common/hadamard", "attention/merge"],
            Self::ShortConvolution => wgsl!["common/sum", "recurrence/short_convolution"],
            Self::Delta(_) => wgsl!["recurrence/delta"],
            Self::Convolve => wgsl!["convolve"],
            Self::LayerNorm => wgsl!["common/sum", "encoder/layer_norm"],
            Self::Add => wgsl!["encoder/add"],
            Self::AttendFully => wgsl!["attention/softmax", "encoder/attend_fully"],
            Self::Rank => wgsl!["rank"],
            Self::Probe | Self::TensorProbe => wgsl!["common/warp_product", "probe"],
        }
    }

    fn constants(self) -> Vec<(&'static str, String)> {
        let mut constants =
            vec![size("THREADS", self.threads()), ("SUMS_IN_FLOATS", self.sums_in_floats().to_string())];
        match self {
            Self::Prepare => constants.push(size("STAGED_VECTORS", LARGEST_BLOCK / 4)),
            Self::Store | Self::Merge => constants.push(size("STAGED_VECTORS", LARGEST_HEAD / 4)),
            Self::Embed(layout) => constants.extend(describe(layout)),
            Self::FewRows(layout, tokens) | Self::FewFloatRows(layout, tokens) => {
                constants.extend(describe(layout).into_iter().chain([size("TOKENS", tokens)]))
            }
            Self::ManyRows(layout) | Self::ManyFloatRows(layout) | Self::TensorRows(layout) => {
                constants.extend(describe(layout).into_iter().chain([size("TOKENS", 8)]))
            }
            Self::Delta(head) => constants.push(size("LARGEST_HEAD", head)),
            Self::Rank => {
                constants.extend([size("MOST_SHARES", MAX_RANK_SHARES), size("FOUND_WORDS", FOUND_WORDS)])
            }
            Self::Probe | Self::TensorProbe => {
                constants.push(("USES_TENSOR_CORES", self.wants_tensor_cores().to_string()))
            }
            _ => {}
        }
        constants
    }
}

/// The columns of a tile on a GPU. Float tiles are single columns, so a GPU takes 16 words of them together.
pub fn span(layout: Layout) -> usize {
    if layout.is_float() { 16 * 32 / layout.bits() } else { layout.span() }
}

/// Whether there are kernels that sum this layout's products in floats: for the types of Bonsai's weights.
pub fn can_sum_in_floats(layout: Layout) -> bool {
    matches!(layout, Layout::Binary | Layout::Ternary | Layout::Base3)
}

fn size(name: &'static str, value: usize) -> (&'static str, String) {
    (name, format!("{value}u"))
}

fn describe(layout: Layout) -> [(&'static str, String); 7] {
    let zero = if layout.bits() < 8 { layout.zero_point() } else { 0 };
    [
        size("BITS", layout.bits()),
        size("SPAN", span(layout)),
        size("SCALE_BYTES", layout.scale_bytes()),
        ("ZERO", format!("{zero}i")),
        ("HAS_MINIMUM", layout.has_minimum().to_string()),
        ("IS_BASE_3", (layout == Layout::Base3).to_string()),
        ("IS_BRAIN_FLOAT", (layout == Layout::Bf16).to_string()),
    ]
}
