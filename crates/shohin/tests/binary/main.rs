//! The `shohin` binary, used as a person would use it.

mod attached_drafters;
mod bad_files;
mod commands;
mod convert;
mod devices;
mod draft;
mod guards;
mod hub;
mod lifecycle;
mod long_context;
mod mock_hub;
mod safetensors;
mod scripted;
mod server;
mod speed_ups;
mod support;
mod tokenizers;
