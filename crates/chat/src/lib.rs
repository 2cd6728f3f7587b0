//! The one way from a chat to a prompt, and from the engine's events back to an answer. The server, the command line,
//! the library and the web package all go through it.
//!
//! A [`ChatProcessor`] turns a [`Chat`] into a [`Prompt`]: its tokens, the grammar that holds the answer to the chat's
//! tools and format, and an empty [`Answer`]. That takes the engine's events, and gives [`Update`]s.

mod answer;
mod chat;
mod effort;
mod error;
mod image;
mod message;
mod processor;
mod template;

pub use answer::{Answer, Block, CallBlock, Change, Update};
pub use chat::{Chat, ChatDefaults, Constraint, Reasoning, ToolChoice, check_tool_name};
pub use effort::Effort;
pub use error::{Error, Result, TemplateError};
pub use image::{Image, ImageProcessor, Placeholder};
pub use message::{Message, Role};
pub use processor::{AnswerPlan, ChatProcessor, Prompt};
pub use shohin_text::{Format, Tool, ToolCall};
pub use template::{CHATML, ChatTemplate, RenderedChat};
