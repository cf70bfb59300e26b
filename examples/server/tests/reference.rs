//! The server against candle-transformers' own Llama.

mod common;

use std::path::{Path, PathBuf};

use candle_core::{DType, Device, Result, Tensor};
use candle_nn::VarBuilder;
use candle_transformers::models::llama::{Cache, Llama, LlamaConfig};
use common::{Server, Shape, relative_difference};
use serde_json::json;
use tokenizers::Tokenizer;

fn reference(folder: &Path, prompt: &[u32], count: usize) -> Result<(Vec<u32>, Vec<Vec<f32>>)> {
    let config = std::fs::read(folder.join("config.json"))?;
    let config = serde_json::from_slice::<LlamaConfig>(&config).unwrap().into_config(false);
    let weights = std::fs::read(folder.join("model.safetensors"))?;
    let weights = VarBuilder::from_buffered_safetensors(weights, DType::F32, &Device::Cpu)?;
    let llama = Llama::load(weights, &config)?;
    let mut cache = Cache::new(true, DType::F32, &config, &Device::Cpu)?;
    let (mut tokens, mut rows, mut past) = (prompt.to_vec(), Vec::new(), 0);
    for _ in 0..count {
        let input = Tensor::new(&tokens[past..], &Device::Cpu)?.unsqueeze(0)?;
        let logits = llama.forward(&input, past, &mut cache)?.squeeze(0)?;
        past = tokens.len();
        tokens.push(logits.argmax(0)?.to_scalar()?);
        rows.push(logits.to_vec1()?);
    }
    Ok((tokens.split_off(prompt.len()), rows))
}

#[test]
fn generated_models_agree_with_the_reference() -> Result<()> {
    let llama3 = json!({
        "rope_type": "llama3",
        "factor": 8.,
        "low_freq_factor": 1.,
        "high_freq_factor": 4.,
        "original_max_position_embeddings": 128,
    });
    let shape = Shape { context: 300, ..Shape::TINY };
    for changes in [
        json!({}),
        json!({ "tie_word_embeddings": true, "rope_theta": 100., "rope_scaling": llama3 }),
    ] {
        let (model, prompt) = (shape.write_with(changes), shape.prompt(270, 1));
        let (tokens, logits) = reference(model.path(), &prompt, 8)?;
        let found = Server::on_cpu(model.path(), "--ranks 3").greedy(&prompt, 8);
        assert_eq!(found.0, tokens);
        assert!(relative_difference(&logits, &found.1) < 1e-4);
    }
    Ok(())
}

#[test]
#[ignore = "needs SmolLM2-135M-Instruct in the folder that SMOLLM2_DIR names"]
fn smollm2_gives_the_reference_tokens_on_one_rank_and_on_three() -> Result<()> {
    let folder = PathBuf::from(std::env::var_os("SMOLLM2_DIR").expect("SMOLLM2_DIR is not set"));
    let tokenizer = Tokenizer::from_file(folder.join("tokenizer.json")).unwrap();
    let text = "<|im_start|>user\nWhat causes the tides?<|im_end|>\n<|im_start|>assistant\n";
    let prompt = tokenizer.encode(text, true).unwrap();
    let (tokens, logits) = reference(&folder, prompt.get_ids(), 24)?;
    let answer = tokenizer.decode(&tokens, true).unwrap();
    for ranks in [1, 3] {
        let server = Server::on_cpu(&folder, &format!("--ranks {ranks} --max-context 64"));
        let request =
            json!({ "prompt": text, "max_tokens": 24, "temperature": 0, "return_logits": true });
        let mut choice = server.complete(&request);
        assert_eq!(choice["token_ids"], json!(tokens));
        assert_eq!(choice["text"], answer);
        let found: Vec<Vec<f32>> = serde_json::from_value(choice["logits"].take()).unwrap();
        let difference = relative_difference(&logits, &found);
        println!("{ranks} rank(s): logits within {difference:.1e} of the reference: {answer}");
        assert!(difference < 1e-3);
    }
    Ok(())
}
