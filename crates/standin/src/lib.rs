//! Stand-ins: models with random weights in a given shape. Speed and memory depend on a model's shape and packing, and
//! not on its values, so a stand-in can time and check a machine before anything is downloaded.

mod bonsai;
mod random;
mod rotation;
mod shape;
mod weights;

pub use bonsai::BONSAI_SHAPES;
pub use random::Random;
pub use rotation::declare_rotation;
pub use shape::{Shape, TensorShapes};
pub use weights::{PACKINGS, plain_range};
