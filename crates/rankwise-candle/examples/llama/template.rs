//! Turns a conversation into the text that the model was tuned on, with the model's own Jinja template.

use minijinja::{Environment, context};
use serde::Serialize;
use serde_json::Value;

use crate::Result;
use crate::files::{ModelFiles, read_json, read_text};

#[derive(Serialize)]
pub struct Message {
    /// `user` or `assistant`.
    pub role: &'static str,
    pub content: String,
}

pub struct ChatTemplate {
    source: String,
    tokenizer_config: Value,
}

impl ChatTemplate {
    pub fn load(files: &ModelFiles) -> Result<Self> {
        let tokenizer_config: Value = read_json(&files.tokenizer_config)?;
        let source = match (&files.chat_template, tokenizer_config["chat_template"].as_str()) {
            (Some(file), _) => read_text(file)?,
            (None, Some(source)) => source.to_owned(),
            (None, None) => {
                return Err(
                    "the model has no chat template; choose an instruction-tuned one".into()
                );
            }
        };
        Ok(Self { source, tokenizer_config })
    }

    /// The text ends where the assistant's next answer begins.
    pub fn render(&self, messages: &[Message]) -> Result<String> {
        let mut environment = Environment::new();
        // Templates are written for these settings, which are those of transformers.
        environment.set_trim_blocks(true);
        environment.set_lstrip_blocks(true);
        let variables = context! {
            messages,
            add_generation_prompt => true,
            bos_token => self.special_token("bos_token"),
            eos_token => self.special_token("eos_token"),
        };
        let text = environment.render_str(&self.source, variables);
        Ok(text.map_err(|cause| format!("the model's chat template fails: {cause}"))?)
    }

    /// A token is given as a string, or as an object with its `content`.
    fn special_token(&self, name: &str) -> &str {
        let token = &self.tokenizer_config[name];
        token.as_str().or(token["content"].as_str()).unwrap_or_default()
    }
}
