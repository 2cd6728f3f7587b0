//! The `shohin` binary, used as a person would use it.

mod agents;
mod attached_drafters;
mod bad_files;
mod commands;
mod connect;
mod convert;
mod devices;
mod draft;
mod embeddings;
mod front_ends;
mod guards;
mod hub;
mod images;
mod inputs;
mod lifecycle;
mod long_context;
mod many_models;
mod mock_hub;
mod model_store;
mod ollama;
#[cfg(target_os = "linux")]
mod overload;
mod privacy;
mod prompt_reports;
mod run_chats;
mod safetensors;
mod scripted;
mod server;
mod speed_ups;
mod stage;
mod support;
mod terminal;
mod tokenizers;
