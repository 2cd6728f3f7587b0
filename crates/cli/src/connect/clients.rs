//! Each client's configuration, in its own format.

/// What a client must know of the server.
pub struct Server {
    /// The root, with no slash at its end.
    pub url: String,
    pub model: String,
    /// The tokens of prompt and answer together.
    pub window: u64,
    pub key: Option<String>,
}

impl Server {
    fn openai_url(&self) -> String {
        format!("{}/v1", self.url)
    }

    /// With no key at all, a client asks the user to log in, or sends the key that it has for another service.
    fn key_or_placeholder(&self) -> &str {
        self.key.as_deref().unwrap_or("none")
    }

    /// Clients keep this much of the window free. Claude Code and opencode ask for at most 32,000 by themselves.
    fn output_limit(&self) -> u64 {
        (self.window / 8).clamp(1, 32_000)
    }

    /// Leaves room for one more tool result, and for the summary that replaces the history.
    fn compaction_threshold(&self) -> u64 {
        self.window / 4 * 3
    }
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Client {
    Codex,
    #[value(alias = "claude-code")]
    Claude,
    Opencode,
    Aider,
    Continue,
    OpenWebui,
}

pub struct Setup {
    pub configuration: String,
    /// Where the user is to put the configuration.
    pub instructions: String,
}

impl Client {
    pub fn setup(self, server: &Server) -> Setup {
        match self {
            Self::Codex => codex(server),
            Self::Claude => claude(server),
            Self::Opencode => opencode(server),
            Self::Aider => aider(server),
            Self::Continue => continue_dev(server),
            Self::OpenWebui => open_webui(server),
        }
    }

    /// In less, an agent's own instructions and tools come close to the size at which it compacts.
    pub fn smallest_window(self) -> u64 {
        match self {
            Self::Codex | Self::Opencode => 16_384,
            Self::Claude => 40_960,
            Self::Aider | Self::Continue | Self::OpenWebui => 0,
        }
    }
}

fn codex(server: &Server) -> Setup {
    let mut configuration = format!(
        r#"model = {model}
model_provider = "shohin"
model_context_window = {window}
model_auto_compact_token_limit = {threshold}
tool_output_token_limit = {output}

[model_providers.shohin]
name = "shohin"
base_url = {url}
wire_api = "responses"
# A CPU may take longer to read a prompt than the five minutes that Codex waits.
stream_idle_timeout_ms = 3600000
"#,
        model = quoted(&server.model),
        window = server.window,
        threshold = server.compaction_threshold(),
        output = server.output_limit(),
        url = quoted(&server.openai_url()),
    );
    if let Some(key) = &server.key {
        configuration +=
            &format!("http_headers = {{ Authorization = {} }}\n", quoted(&format!("Bearer {key}")));
    }
    let instructions =
        "save this as ~/.codex/config.toml; if that exists, the first five lines go above its first [table]";
    Setup { configuration, instructions: instructions.into() }
}

fn claude(server: &Server) -> Setup {
    let configuration = exports(&[
        ("ANTHROPIC_BASE_URL", &server.url),
        ("ANTHROPIC_AUTH_TOKEN", server.key_or_placeholder()),
        // A key for Anthropic's own service would be sent along.
        ("ANTHROPIC_API_KEY", ""),
        ("ANTHROPIC_MODEL", &server.model),
        // Subagents and background tasks ask for a model by its class.
        ("ANTHROPIC_DEFAULT_OPUS_MODEL", &server.model),
        ("ANTHROPIC_DEFAULT_SONNET_MODEL", &server.model),
        ("ANTHROPIC_DEFAULT_HAIKU_MODEL", &server.model),
        ("CLAUDE_CODE_MAX_CONTEXT_TOKENS", &server.window.to_string()),
        ("CLAUDE_CODE_MAX_OUTPUT_TOKENS", &server.output_limit().to_string()),
        ("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1"),
    ]);
    Setup {
        configuration,
        instructions: "run these lines in a shell, and then `claude` in the same one".into(),
    }
}

fn opencode(server: &Server) -> Setup {
    let configuration = format!(
        r#"{{
  "$schema": "https://opencode.ai/config.json",
  "model": {full_name},
  "small_model": {full_name},
  "provider": {{
    "shohin": {{
      "npm": "@ai-sdk/openai-compatible",
      "options": {{ "baseURL": {url}, "apiKey": {key} }},
      "models": {{
        {model}: {{ "tool_call": true, "limit": {{ "context": {window}, "output": {output} }} }}
      }}
    }}
  }}
}}
"#,
        full_name = quoted(&format!("shohin/{}", server.model)),
        url = quoted(&server.openai_url()),
        key = quoted(server.key_or_placeholder()),
        model = quoted(&server.model),
        window = server.window,
        output = server.output_limit(),
    );
    let instructions = "save this as opencode.json in your project, or as ~/.config/opencode/opencode.json";
    Setup { configuration, instructions: instructions.into() }
}

fn aider(server: &Server) -> Setup {
    let model = quoted(&format!("openai/{}", server.model));
    let configuration = format!(
        "model: {model}
openai-api-base: {url}
openai-api-key: {key}
show-model-warnings: false
max-chat-history-tokens: {history}
",
        url = quoted(&server.openai_url()),
        key = quoted(server.key_or_placeholder()),
        // The rest of the window is for the files that are being edited.
        history = server.window / 4,
    );
    let instructions = format!(
        r#"save this as .aider.conf.yml in your project or home folder. aider reads the context size from another file, so save the next line beside it as .aider.model.metadata.json
{{{model}: {{"max_input_tokens": {window}, "max_output_tokens": {output}, "litellm_provider": "openai", "mode": "chat"}}}}"#,
        window = server.window,
        output = server.output_limit(),
    );
    Setup { configuration, instructions }
}

fn continue_dev(server: &Server) -> Setup {
    let configuration = format!(
        r#"name: shohin
version: "1.0.0"
schema: v1
models:
  - name: {model}
    provider: openai
    model: {model}
    apiBase: {url}
    apiKey: {key}
    roles: [chat, edit, apply]
    capabilities: [tool_use]
    defaultCompletionOptions:
      contextLength: {window}
      maxTokens: {output}
"#,
        model = quoted(&server.model),
        url = quoted(&server.openai_url()),
        key = quoted(server.key_or_placeholder()),
        window = server.window,
        output = server.output_limit(),
    );
    let instructions = "save this as ~/.continue/config.yaml; if that exists, add the entry to its `models`";
    Setup { configuration, instructions: instructions.into() }
}

fn open_webui(server: &Server) -> Setup {
    let configuration = exports(&[
        ("OPENAI_API_BASE_URL", &server.openai_url()),
        ("OPENAI_API_KEY", server.key_or_placeholder()),
        ("DEFAULT_MODELS", &server.model),
        ("ENABLE_CONTEXT_COMPACTION", "true"),
        ("CONTEXT_COMPACTION_TOKEN_THRESHOLD", &server.compaction_threshold().to_string()),
    ]);
    let instructions = "run these lines in a shell, and then `open-webui serve --port 3000` in the same one. \
        Settings that Open WebUI has saved go before these; change those in its admin settings";
    Setup { configuration, instructions: instructions.into() }
}

/// A string that reads the same in JSON, TOML and YAML.
fn quoted(text: &str) -> String {
    let escape = |character: char| match character {
        '"' | '\\' => format!("\\{character}"),
        // opencode and Continue expand `{file:…}` and `${{…}}` before they parse. The others are line breaks in YAML,
        // or not allowed there.
        '{' | '\0'..='\x1f' | '\x7f'..='\u{9f}' | '\u{2028}' | '\u{2029}' | '\u{fffe}' | '\u{ffff}' => {
            format!("\\u{:04x}", u32::from(character))
        }
        _ => character.into(),
    };
    format!("\"{}\"", text.chars().map(escape).collect::<String>())
}

/// Lines for a POSIX shell.
fn exports(variables: &[(&str, &str)]) -> String {
    let line = |(name, value): &(&str, &str)| format!("export {name}='{}'\n", value.replace('\'', r"'\''"));
    variables.iter().map(line).collect()
}
