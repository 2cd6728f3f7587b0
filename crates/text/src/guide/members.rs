//! Lark for the members of an object, in any order and each at most once.
//!
//! An llguidance rule may carry a word of 64 bits. Here each bit says whether one name has been given.

use crate::tools::object::ObjectSchema;

/// The names that get a bit. Any further ones may be repeated, or left out even if they are required.
pub const TRACKED_NAMES: usize = 64;
/// If they are free, the top three bits count the names that the schema does not mention.
const COUNTER: &str = "[61:64]";
const COUNTER_START: usize = 61;

/// The conditions and the updates of the word, for one object's rules.
pub struct Members {
    names: usize,
    required: usize,
}

impl Members {
    pub fn new(names: usize, required: usize) -> Self {
        Self { names, required: required.min(TRACKED_NAMES) }
    }

    /// To follow the alternative that ends the object.
    pub fn if_complete(&self) -> String {
        if self.required == 0 { String::new() } else { format!(" %if is_ones([0:{}])", self.required) }
    }

    /// To follow an alternative that needs one more of the names.
    pub fn if_any_left(&self) -> String {
        if self.names > TRACKED_NAMES {
            String::new()
        } else {
            format!(" %if not(is_ones([0:{}]))", self.names)
        }
    }

    /// To end the alternative for the name at `index`, which goes on with the rule `next`.
    pub fn after_name(&self, index: usize, next: &str) -> String {
        if index < TRACKED_NAMES {
            format!("{next}::set_bit({index}) %if bit_clear({index})")
        } else {
            format!("{next}::_")
        }
    }

    /// The same for a name that the schema does not mention. While a required name is missing there may be only seven,
    /// so that a model that keeps inventing names is brought to an end.
    pub fn after_other(&self, object: &ObjectSchema, next: &str) -> String {
        if self.names > COUNTER_START {
            format!("{next}::_")
        } else if self.required == 0 || object.expects_others {
            // llguidance refuses a rule that makes no use of its word, so this counts even where nothing reads it.
            format!("{next}::incr({COUNTER})")
        } else {
            format!("{next}::incr({COUNTER}) %if or(is_ones([0:{}]), not(is_ones({COUNTER})))", self.required)
        }
    }
}
