//! The JSON of a response and of its events.

use serde::Serialize;
use serde_json::{Map, Value};

use crate::api::shared::report::Probabilities;

#[derive(Serialize)]
#[serde(tag = "object", rename = "response")]
pub struct Response<'a> {
    pub id: String,
    pub created_at: u64,
    pub model: &'a str,
    pub status: &'static str,
    pub output: Vec<Item<'a>>,
    pub error: Option<Value>,
    pub incomplete_details: Option<Value>,
    pub usage: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timings: Option<Value>,
    pub store: bool,
    #[serde(flatten)]
    pub repeated: &'a Map<String, Value>,
}

#[derive(Serialize)]
pub struct Item<'a> {
    pub id: String,
    pub status: &'static str,
    #[serde(flatten)]
    pub body: ItemBody<'a>,
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum ItemBody<'a> {
    Reasoning { summary: [(); 0], content: Vec<ContentPart<'a>> },
    Message { role: &'static str, content: Vec<ContentPart<'a>> },
    FunctionCall(OutputCall<'a>),
    CustomToolCall(OutputCall<'a>),
    ToolSearchCall { call_id: String, execution: &'static str, arguments: &'a Map<String, Value> },
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum ContentPart<'a> {
    ReasoningText { text: &'a str },
    OutputText { text: &'a str, annotations: [(); 0], logprobs: Probabilities<'a> },
}

#[derive(Serialize)]
pub struct OutputCall<'a> {
    pub call_id: String,
    pub name: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub namespace: Option<&'a str>,
    #[serde(flatten)]
    pub text: Text,
}

/// The text of an item, under the key that its kind uses; or a piece of that.
#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Text {
    Arguments(String),
    Input(String),
    #[serde(rename = "text")]
    Whole(String),
    Delta(String),
}

#[derive(Serialize)]
pub struct Event<'a> {
    #[serde(rename = "type")]
    pub kind: &'a str,
    pub sequence_number: usize,
    #[serde(flatten)]
    pub body: EventBody<'a>,
}

#[derive(Serialize)]
#[serde(untagged)]
pub enum EventBody<'a> {
    Response {
        response: Box<Response<'a>>,
    },
    /// OpenAI documents the error's fields at the top of the event, and sends them in an object of their own.
    Error {
        #[serde(flatten)]
        fields: Value,
    },
    Item {
        output_index: usize,
        item: Item<'a>,
    },
    Part {
        #[serde(flatten)]
        location: Location,
        part: ContentPart<'a>,
    },
    Text {
        #[serde(flatten)]
        location: Location,
        #[serde(flatten)]
        text: Text,
        #[serde(skip_serializing_if = "Option::is_none")]
        name: Option<&'a str>,
        #[serde(skip_serializing_if = "Option::is_none")]
        logprobs: Option<Probabilities<'a>>,
    },
}

/// Where in the response an event's text belongs.
#[derive(Serialize)]
pub struct Location {
    pub output_index: usize,
    pub item_id: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub content_index: Option<usize>,
}
