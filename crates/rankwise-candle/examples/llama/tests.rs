//! Tests on a tiny model with made-up weights, and with the hub's model against Python's transformers.

use std::collections::HashMap;
use std::path::Path;
use std::process::{Command, Stdio};

use candle_core::{Device, Tensor};
use candle_nn::VarMap;
use clap::Parser;
use rankwise::ProcessGroup;
use rankwise_candle::{TensorGroup, group_device};
use rankwise_tests::{Ranks, job_folder};
use serde_json::json;

use crate::chat::Chat;
use crate::config::Config;
use crate::files::{ModelFiles, WEIGHTS};
use crate::fine_tune::{Trainer, by_name, loss};
use crate::model::Llama;
use crate::{Args, Result};

/// The tiny model's tokens. Like its heads and hidden units, they do not divide evenly between two ranks.
const WORDS: [&str; 11] = ["end", "a", "b", "c", "d", "e", "f", "g", "h", "i", "j"];

/// Rank 0 writes the tiny model to the job's folder.
fn tiny_model(group: &TensorGroup) -> Result<ModelFiles> {
    let folder = job_folder().unwrap();
    if group.rank() == 0 {
        write_tiny_settings(&folder)?;
        write_tiny_weights(&folder)?;
    }
    ModelFiles::find_on_all_ranks(group, folder.to_str().unwrap())
}

fn write_tiny_settings(folder: &Path) -> Result<()> {
    let vocab: HashMap<_, _> = WORDS.iter().enumerate().map(|(id, word)| (word, id)).collect();
    let config = json!({
        "model_type": "llama", "hidden_size": 24, "num_attention_heads": 6, "num_key_value_heads": 3,
        "num_hidden_layers": 2, "max_position_embeddings": 16, "rms_norm_eps": 1e-5, "eos_token_id": 0,
    });
    let tokenizer = json!({
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "vocab": vocab, "unk_token": "end"},
    });
    let template =
        json!({"chat_template": "{% for one in messages %}{{ one.content }} {% endfor %}"});
    std::fs::write(folder.join("config.json"), config.to_string())?;
    std::fs::write(folder.join("tokenizer.json"), tokenizer.to_string())?;
    Ok(std::fs::write(folder.join("tokenizer_config.json"), template.to_string())?)
}

fn write_tiny_weights(folder: &Path) -> Result<()> {
    let mut shapes = vec![
        ("model.embed_tokens.weight".to_owned(), vec![WORDS.len(), 24]),
        ("lm_head.weight".to_owned(), vec![WORDS.len(), 24]),
        ("model.norm.weight".to_owned(), vec![24]),
    ];
    for layer in 0..2 {
        let parts: [(&str, &[usize]); 11] = [
            ("input_layernorm.weight", &[24]),
            ("self_attn.q_proj.weight", &[24, 24]),
            ("self_attn.q_proj.bias", &[24]),
            ("self_attn.k_proj.weight", &[12, 24]),
            ("self_attn.v_proj.weight", &[12, 24]),
            ("self_attn.o_proj.weight", &[24, 24]),
            ("self_attn.o_proj.bias", &[24]),
            ("post_attention_layernorm.weight", &[24]),
            ("mlp.gate_proj.weight", &[37, 24]),
            ("mlp.up_proj.weight", &[37, 24]),
            ("mlp.down_proj.weight", &[24, 37]),
        ];
        shapes.extend(
            parts.map(|(part, shape)| (format!("model.layers.{layer}.{part}"), shape.to_vec())),
        );
    }
    let mut weights = HashMap::new();
    for (index, (name, shape)) in shapes.into_iter().enumerate() {
        let mean = if name.contains("norm") { 1.0 } else { 0.0 };
        let value = |at: usize| mean + 0.3 * ((at * at + 31 * index) as f64 * 0.73).sin() as f32;
        let values = (0..shape.iter().product()).map(value).collect();
        weights.insert(name, Tensor::from_vec(values, shape, &Device::Cpu)?);
    }
    Ok(candle_core::safetensors::save(&weights, folder.join(WEIGHTS))?)
}

/// Asserts that each gradient on a 2×2 mesh is within `tolerance` of one process's, whose loss is the mean of both windows'.
fn assert_gradients_of_one_process(
    group: &TensorGroup,
    files: &ModelFiles,
    windows: [&[u32]; 2],
    tolerance: f32,
) -> Result<()> {
    let device = group.device();
    let config = Config::read(&files.config)?;
    let mut trainer = Trainer::new(group, 2, &config, files.open_checkpoint(device)?)?;
    let step = trainer.step(windows[trainer.dp.rank()])?;

    let alone = TensorGroup::new(ProcessGroup::builder(group_device(device)?).build()?, device)?;
    let whole_vars = VarMap::new();
    let whole =
        Llama::load(&alone, &config, &files.open_checkpoint(device)?.with_var_map(&whole_vars))?;
    let expected = ((loss(&whole, windows[0])? + loss(&whole, windows[1])?)? / 2.0)?.backward()?;

    let whole_vars = by_name(&whole_vars);
    let mut largest = 0.0_f32;
    for (name, var) in by_name(&trainer.vars) {
        let actual = trainer.gather(&name, step.gradients.get(&var).unwrap())?;
        let expected = expected.get(&whole_vars[&name]).unwrap();
        assert!(expected.abs()?.max_all()?.to_scalar::<f32>()? > 1e-4, "{name} has no gradient");
        let difference = (actual - expected)?.abs()?.max_all()?.to_scalar::<f32>()?;
        assert!(difference <= tolerance, "the gradient of {name} is {difference:e} off");
        largest = largest.max(difference);
    }
    eprintln!("{} gradients are within {largest:e} of one process's", whole_vars.len());
    Ok(group.group().barrier()?)
}

fn tiny_gradients(device: &Device) -> Result<()> {
    let group = TensorGroup::from_env(device)?;
    assert_gradients_of_one_process(
        &group,
        &tiny_model(&group)?,
        [&[1, 9, 3, 3, 10, 0, 5], &[7, 2, 8, 4]],
        1e-5,
    )
}

#[test]
fn a_mesh_gives_the_gradients_of_one_process() {
    // All have the local rank 0 then, and only rank 0 may look for the model before it is there.
    Ranks::sharing_a_gpu(&[4]).run(|| tiny_gradients(&Device::Cpu).unwrap());
}

#[test]
#[ignore = "needs a GPU, and the cuda feature"]
fn a_mesh_gives_the_gradients_of_one_process_on_nccl() {
    Ranks::sharing_a_gpu(&[4]).run(|| tiny_gradients(&Device::new_cuda(0).unwrap()).unwrap());
}

fn tune_and_chat(device: &Device) -> Result<()> {
    let group = TensorGroup::from_env(device)?;
    tiny_model(&group)?;
    let folder = job_folder().unwrap().display().to_string();
    let text = format!("{folder}/text");
    let tuned = format!("{folder}/tuned");
    if group.rank() == 0 {
        std::fs::write(&text, "a b j c i d end")?;
    }
    let flags = ["--dp", "2", "--window", "8", "--steps", "60", "--learning-rate", "0.01"];
    let paths = ["llama", "--model", &folder, "--fine-tune", &text, "--save", &tuned];
    crate::run(&group, &Args::parse_from(paths.iter().chain(&flags)))?;

    let files = ModelFiles::find_on_all_ranks(&group, &tuned)?;
    let too_many = Chat::load(&group, &files).err().unwrap().to_string();
    assert!(too_many.contains("at most 3 ranks"), "{too_many}");
    if let Some(three) = group.group().split((group.rank() < 3).then_some(0), 0)? {
        let mut chat = Chat::load(&TensorGroup::new(three, device)?, &files)?;
        // With 12 tokens for the answer, the second turn fits only without the first.
        for _turn in 0..2 {
            let mut streamed = Vec::new();
            assert_eq!(chat.answer("a b", 12, &mut streamed)?.tokens, [10, 3, 9, 4, 0]);
            assert_eq!(streamed, b"j c i d");
        }
        let too_long = chat.answer("a b", 15, &mut Vec::new()).err().unwrap().to_string();
        assert!(too_long.contains("context of 16"), "{too_long}");
    }
    Ok(group.group().barrier()?)
}

#[test]
fn a_model_that_is_tuned_and_saved_recites_its_text() {
    Ranks::processes(&[4]).run(|| tune_and_chat(&Device::Cpu).unwrap());
}

#[test]
#[ignore = "needs a GPU, and the cuda feature"]
fn a_model_that_is_tuned_and_saved_recites_its_text_on_nccl() {
    Ranks::sharing_a_gpu(&[4]).run(|| tune_and_chat(&Device::new_cuda(0).unwrap()).unwrap());
}

const PROMPTS: [&str; 2] = [
    "Explain in one sentence what a GPU is.",
    "Translate \"good morning\" into French, s'il vous plaît.",
];
const ANSWER_TOKENS: usize = 32;

fn default_model() -> String {
    Args::parse_from(["llama"]).model
}

fn tokens_of_transformers() -> String {
    let python = std::env::var_os("RANKWISE_TEST_PYTHON")
        .expect("RANKWISE_TEST_PYTHON names a Python with transformers");
    let mut reference = Command::new("timeout");
    reference.arg("600").arg(python).args(["-c", include_str!("reference.py")]);
    reference.arg(default_model()).arg(ANSWER_TOKENS.to_string()).args(PROMPTS);
    let output = reference.stderr(Stdio::inherit()).output().unwrap();
    assert!(output.status.success());
    String::from_utf8(output.stdout).unwrap()
}

#[test]
#[ignore = "needs the model hub and Python's transformers; `just test-llama` installs that"]
fn the_hubs_model_gives_the_tokens_of_transformers() {
    let expected = std::env::var("EXPECTED").unwrap_or_else(|_| tokens_of_transformers());
    let expected_lines: Vec<_> = expected.lines().collect();
    assert_eq!(expected_lines.len(), PROMPTS.len());
    Ranks::processes(&[1, 2, 3]).env("EXPECTED", &expected).env("RAYON_NUM_THREADS", "1").run(
        || {
            let group = TensorGroup::from_env(&Device::Cpu).unwrap();
            let files = ModelFiles::find_on_all_ranks(&group, &default_model()).unwrap();
            let mut chat = Chat::load(&group, &files).unwrap();
            for (prompt, expected) in PROMPTS.iter().zip(&expected_lines) {
                let answer = chat.answer(prompt, ANSWER_TOKENS, &mut std::io::sink()).unwrap();
                assert_eq!(format!("{:?}", answer.tokens), *expected);
            }
        },
    );
}

#[test]
#[ignore = "needs the model hub, a release build and 16 GB of memory"]
fn the_hubs_model_has_the_gradients_of_one_process() {
    Ranks::processes(&[4]).env("RAYON_NUM_THREADS", "1").run(|| {
        let group = TensorGroup::from_env(&Device::Cpu).unwrap();
        let files = ModelFiles::find_on_all_ranks(&group, &default_model()).unwrap();
        let tokenizer = files.load_tokenizer().unwrap();
        let encoded = PROMPTS.map(|prompt| tokenizer.encode(prompt, false).unwrap());
        let windows = [encoded[0].get_ids(), encoded[1].get_ids()];
        // Over this model's 30 layers, rounding to `f32` alone moves one process's gradients by up to 9e-5.
        assert_gradients_of_one_process(&group, &files, windows, 5e-5).unwrap();
    });
}
