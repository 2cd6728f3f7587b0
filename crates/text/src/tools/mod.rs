//! Tool calls, in the two forms that Bonsai's templates teach.
//!
//! ```text
//! <tool_call>                                <tool_call>
//! {"name": "f", "arguments": {"x": 1}}       <function=f>
//! </tool_call>                               <parameter=x>
//!                                            1
//!                                            </parameter>
//!                                            </function>
//!                                            </tool_call>
//! ```

mod parse;
pub(crate) mod schema;

use serde_json::{Map, Value as Json};

pub(crate) use self::parse::{Reading, read_call};

pub(crate) const CALL_OPEN: &str = "<tool_call>";
pub(crate) const CALL_CLOSE: &str = "</tool_call>";
pub(crate) const FUNCTION_OPEN: &str = "<function=";
pub(crate) const FUNCTION_CLOSE: &str = "</function>";
pub(crate) const PARAMETER_OPEN: &str = "<parameter=";
pub(crate) const PARAMETER_CLOSE: &str = "</parameter>";

/// Something that the model may call.
#[derive(Clone, Debug)]
pub struct Tool {
    /// What it calls it.
    pub name: String,
    /// A JSON schema for the arguments; null if there are none.
    pub parameters: Json,
    /// Whether a part of the schema that cannot be enforced is an error.
    pub strict: bool,
}

impl Tool {
    /// The schema of the arguments' object, past a reference at its top.
    pub(crate) fn object(&self) -> &Json {
        schema::resolve(self.parameters.get("$ref"), &self.parameters).unwrap_or(&self.parameters)
    }

    pub(crate) fn properties(&self) -> &Json {
        &self.object()["properties"]
    }
}

/// A call that the model has made.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Call {
    /// The tool's.
    pub name: String,
    /// Typed by its schema.
    pub arguments: Map<String, Json>,
}

/// The form of a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CallSyntax {
    /// One JSON object.
    Json,
    /// A tag for each argument, in which strings are bare.
    Xml,
}

impl CallSyntax {
    /// The form in which `prompt` calls the tool `name`, if it is one of these.
    pub(crate) fn used_in(prompt: &str, name: &str) -> Option<Self> {
        let forms =
            [(Self::Xml, format!("{FUNCTION_OPEN}{name}>")), (Self::Json, format!("{{\"name\": \"{name}\""))];
        forms
            .into_iter()
            .find(|(_, start)| prompt.contains(&format!("{CALL_OPEN}\n{start}")))
            .map(|(syntax, _)| syntax)
    }
}
