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

pub(crate) mod object;
pub(crate) mod parameter;
mod parse;
pub(crate) mod schema;
mod stream;
mod syntax;
mod validate;
mod xml;

use serde_json::{Map, Value as Json, json};

pub(crate) use self::parse::read_call;
pub(crate) use self::stream::CallStream;
pub(crate) use self::syntax::{Mismatch, begun_len, read_head};

/// The tag that opens a call.
pub const CALL_OPEN: &str = "<tool_call>";
/// The tag that closes a call.
pub const CALL_CLOSE: &str = "</tool_call>";
pub(crate) const FUNCTION_OPEN: &str = "<function=";
pub(crate) const FUNCTION_CLOSE: &str = "</function>";
pub(crate) const PARAMETER_OPEN: &str = "<parameter=";
pub(crate) const PARAMETER_CLOSE: &str = "</parameter>";

/// A function that the model may call.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Tool {
    /// The tool's name.
    pub name: String,
    /// A JSON schema for the arguments; null if there are none.
    pub parameters: Json,
    /// Whether calls are held to every keyword of the schema, and to its order of keys. Otherwise they are held only to its
    /// shape, and any valid call comes out as the model meant it.
    pub strict: bool,
    /// Whether it is left out of the prompt's list of tools, and described by the message that loads it. A tool that is
    /// added to a chat that way leaves the cached prompt as it is.
    pub is_deferred: bool,
    /// What the chat template shows the model, in the shape of OpenAI's `tools`.
    pub definition: Json,
}

impl Tool {
    /// A tool that is not strict. `parameters` is a JSON schema for its arguments.
    pub fn new(name: impl Into<String>, description: Option<&str>, parameters: Json) -> Self {
        let name = name.into();
        let fields =
            [("name", json!(name)), ("description", json!(description)), ("parameters", parameters.clone())];
        let function = Json::from_iter(fields.into_iter().filter(|(_, value)| !value.is_null()));
        Self {
            name,
            parameters,
            strict: false,
            is_deferred: false,
            definition: json!({"type": "function", "function": function}),
        }
    }
}

/// A call that the model has made.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ToolCall {
    /// What a client knows the call by. The model gives none.
    pub id: Option<String>,
    /// The tool's name.
    pub name: String,
    /// The arguments, with the types that the tool's schema gives them.
    pub arguments: Map<String, Json>,
}

impl ToolCall {
    /// A call with no id.
    pub fn new(name: impl Into<String>, arguments: Map<String, Json>) -> Self {
        Self { id: None, name: name.into(), arguments }
    }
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
    pub fn used_in(prompt: &str, name: &str) -> Option<Self> {
        let forms =
            [(Self::Xml, format!("{FUNCTION_OPEN}{name}>")), (Self::Json, format!("{{\"name\": \"{name}\""))];
        forms
            .into_iter()
            .find(|(_, start)| prompt.contains(&format!("{CALL_OPEN}\n{start}")))
            .map(|(syntax, _)| syntax)
    }
}
