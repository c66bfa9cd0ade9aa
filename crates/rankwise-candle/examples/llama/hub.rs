//! Downloads from the model hub, into `~/.cache/rankwise`.
//!
//! It takes one plain request for each file, which any mirror of the hub can answer.

use std::env;
use std::path::PathBuf;
use std::time::Duration;

use tempfile::NamedTempFile;

use crate::Result;

/// A mirror may fetch a whole file before it sends its first byte.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(300);

/// Returns the file at once if it has been downloaded before.
pub fn download(model: &str, name: &str) -> Result<PathBuf> {
    let home = env::home_dir().ok_or("there is no home folder to download to; set HOME")?;
    let folder = home.join(".cache/rankwise").join(format!("model--{}", model.replace('/', "--")));
    let file = folder.join(name.replace('/', "--"));
    if file.is_file() {
        return Ok(file);
    }

    let endpoint = env::var("HF_ENDPOINT").unwrap_or_else(|_| "https://huggingface.co".into());
    let agent = ureq::builder().try_proxy_from_env(true).timeout_read(SILENCE_TIMEOUT).build();
    let mut request = agent.get(&format!("{endpoint}/{model}/resolve/main/{name}"));
    if let Ok(token) = env::var("HF_TOKEN") {
        request = request.set("Authorization", &format!("Bearer {token}"));
    }
    let mut body = request.call()?.into_reader();
    eprintln!("downloading {name} to {}", folder.display());
    std::fs::create_dir_all(&folder)?;
    // The file gets its name only when it is whole.
    let mut partial = NamedTempFile::new_in(&folder)?;
    std::io::copy(&mut body, &mut partial)?;
    partial.persist(&file)?;
    Ok(file)
}
