//! Answers prompts. Rank 0 reads them and prints the answers; all ranks compute the same tokens.

use std::io::{BufRead, IsTerminal, Write};
use std::time::Instant;

use candle_core::IndexOp;
use rankwise_candle::TensorGroup;
use tokenizers::Tokenizer;

use crate::Result;
use crate::config::Config;
use crate::files::ModelFiles;
use crate::model::{Cache, Llama};
use crate::template::{ChatTemplate, Message};

#[derive(clap::Args)]
pub struct ChatArgs {
    #[arg(conflicts_with = "fine_tune")]
    pub prompt: Option<String>,
    /// The most tokens in an answer
    #[arg(long, default_value_t = 256)]
    pub tokens: usize,
    /// After each answer, print its token ids, its speed and each rank's peak memory
    #[arg(long)]
    pub stats: bool,
}

pub struct Chat {
    config: Config,
    model: Llama,
    tokenizer: Tokenizer,
    template: ChatTemplate,
    messages: Vec<Message>,
}

pub struct Answer {
    /// They include the one that ended the answer.
    pub tokens: Vec<u32>,
    /// It leaves out the first token, whose time is that of reading the prompt.
    tokens_per_second: f64,
}

pub fn run(group: &TensorGroup, files: &ModelFiles, args: &ChatArgs) -> Result<()> {
    let mut chat = Chat::load(group, files)?;
    let mut output: Box<dyn Write> =
        if group.rank() == 0 { Box::new(std::io::stdout()) } else { Box::new(std::io::sink()) };
    let mut answer = |prompt: &str| -> Result<()> {
        let answer = chat.answer(prompt, args.tokens, &mut output)?;
        writeln!(output)?;
        if args.stats {
            let peaks = group.group().all_gather_value(&peak_memory_mib()?)?;
            writeln!(output, "tokens={:?}", answer.tokens)?;
            writeln!(output, "tokens_per_second={:.1}", answer.tokens_per_second)?;
            writeln!(output, "peak_host_mib={peaks:?}")?;
        }
        Ok(())
    };
    if let Some(prompt) = &args.prompt {
        return answer(prompt);
    }
    while let Some(prompt) = next_prompt(group)? {
        answer(&prompt)?;
    }
    Ok(())
}

/// The next line of rank 0's input that is not blank, or `None` at its end.
fn next_prompt(group: &TensorGroup) -> Result<Option<String>> {
    let typed = if group.rank() == 0 { read_prompt()? } else { None };
    // The user may take any time to type.
    Ok(group.group().with_timeout(None).broadcast_value(Some(&typed), 0)?)
}

fn read_prompt() -> Result<Option<String>> {
    let mut input = std::io::stdin().lock();
    loop {
        if input.is_terminal() {
            print!("> ");
            std::io::stdout().flush()?;
        }
        let mut line = Vec::new();
        if input.read_until(b'\n', &mut line)? == 0 {
            return Ok(None);
        }
        let prompt = String::from_utf8_lossy(&line).trim().to_owned();
        if !prompt.is_empty() {
            return Ok(Some(prompt));
        }
    }
}

fn peak_memory_mib() -> Result<u64> {
    Ok(procfs::process::Process::myself()?.status()?.vmhwm.unwrap_or_default() / 1024)
}

impl Chat {
    pub fn load(group: &TensorGroup, files: &ModelFiles) -> Result<Self> {
        let config = Config::read(&files.config)?;
        Ok(Self {
            tokenizer: files.load_tokenizer()?,
            template: ChatTemplate::load(files)?,
            model: Llama::load(group, &config, &files.open_checkpoint(group.device())?)?,
            config,
            messages: Vec::new(),
        })
    }

    /// Continues the conversation, and writes each piece of the answer to `output` as soon as it is known.
    pub fn answer(
        &mut self,
        prompt: &str,
        max_tokens: usize,
        output: &mut impl Write,
    ) -> Result<Answer> {
        self.messages.push(Message { role: "user", content: prompt.to_owned() });
        let mut input = self.encode_conversation(max_tokens)?;
        let mut cache = Cache::default();
        let mut decoder = self.tokenizer.decode_stream(true);
        let mut content = String::new();
        let mut tokens = Vec::new();
        let mut first_token_time = None;
        while tokens.len() < max_tokens {
            let token = self.next_token(&input, &mut cache)?;
            first_token_time.get_or_insert_with(Instant::now);
            tokens.push(token);
            if self.config.ends_answer(token) {
                break;
            }
            // A token may end in the middle of a character, and then gives no text yet.
            if let Some(piece) = decoder.step(token)? {
                write!(output, "{piece}")?;
                output.flush()?;
                content += &piece;
            }
            input = vec![token];
        }
        self.messages.push(Message { role: "assistant", content });
        let tokens_per_second = first_token_time
            .map_or(0.0, |time| (tokens.len() - 1) as f64 / time.elapsed().as_secs_f64());
        Ok(Answer { tokens, tokens_per_second })
    }

    /// Forgets the oldest turns until the conversation and an answer fit in the model's context.
    fn encode_conversation(&mut self, max_tokens: usize) -> Result<Vec<u32>> {
        let context = self.config.max_position_embeddings;
        loop {
            let encoded = self.tokenizer.encode(self.template.render(&self.messages)?, false)?;
            if encoded.len().saturating_add(max_tokens) <= context {
                return Ok(encoded.get_ids().to_vec());
            }
            if self.messages.len() == 1 {
                return Err(format!(
                    "the prompt's {} tokens and --tokens {max_tokens} do not fit in the model's context of {context}",
                    encoded.len()
                )
                .into());
            }
            self.messages.drain(..2);
        }
    }

    /// The likeliest token after those in `cache` and in `input`.
    fn next_token(&self, input: &[u32], cache: &mut Cache) -> Result<u32> {
        /// A long prompt is read in pieces, since attention takes memory for new tokens times all tokens.
        const PIECE_LEN: usize = 256;
        let mut last = None;
        for piece in input.chunks(PIECE_LEN) {
            last = Some(self.model.hidden_states(piece, cache)?.i(piece.len() - 1..)?);
        }
        let last = last.ok_or("the model's chat template gives no text")?;
        Ok(self.model.logits(&last)?.squeeze(0)?.argmax(0)?.to_scalar()?)
    }
}
