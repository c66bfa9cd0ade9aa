//! Everything that `doctor` finds, and its text form. The field names are those of `--json`.

use std::fmt;

use rankwise_backend::__private::{
    installed_plugins, linked_backends, plugin_folders, selected_backend,
};
use serde::Serialize;

use super::environment;
use super::gpu::{self, CudaReport};
use super::probe::Probe;
use super::shadowed::{ShadowedFile, shadowed_files};

#[derive(Serialize)]
pub struct Report {
    /// The backend that `--backend` names.
    pub requested: Option<Probe>,
    /// The backend that `RANKWISE_BACKEND` names.
    from_variable: Option<Probe>,
    /// The backends that are linked into this program.
    backends: Vec<Probe>,
    plugins: Vec<Probe>,
    plugin_folders: Vec<String>,
    shadowed: Vec<ShadowedFile>,
    nccl: Vec<Probe>,
    cuda: CudaReport,
    /// The problems with environment variables.
    environment: Vec<String>,
}

impl Report {
    pub fn collect(requested: Option<Probe>) -> Self {
        let probe = |name: &str| Probe::run(name.as_ref());
        let mut report = Self {
            requested,
            from_variable: selected_backend().as_deref().map(Probe::run),
            backends: linked_backends().into_iter().map(probe).collect(),
            plugins: installed_plugins().iter().map(|name| probe(name)).collect(),
            plugin_folders: plugin_folders()
                .iter()
                .map(|path| path.display().to_string())
                .collect(),
            shadowed: shadowed_files(),
            nccl: gpu::nccl_libraries(),
            cuda: gpu::cuda_report(),
            environment: Vec::new(),
        };
        report.environment = environment::problems(&report.loaded_selections());
        report
    }

    fn loaded_selections(&self) -> Vec<&str> {
        let selected = self.requested.iter().chain(&self.from_variable);
        let probes = selected.chain(&self.backends).chain(&self.plugins);
        probes.filter(|probe| probe.loaded.is_some()).map(|probe| &*probe.selection).collect()
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(probe) = &self.requested {
            writeln!(f, "--backend")?;
            write_probe(f, probe)?;
        }
        if let Some(probe) = &self.from_variable {
            writeln!(f, "RANKWISE_BACKEND")?;
            write_probe(f, probe)?;
        }
        write_section(f, "Linked backends", &self.backends, "none")?;
        write_section(
            f,
            &format!("Plugins in {}", self.plugin_folders.join(", ")),
            &self.plugins,
            "none; list the folders of librankwise_NAME.so files in RANKWISE_PLUGIN_PATH",
        )?;
        for ShadowedFile { path, by } in &self.shadowed {
            writeln!(f, "      {path} is shadowed by {by}; give its path to use it")?;
        }
        write_section(f, "NCCL libraries, in the order of search", &self.nccl, "none")?;
        if !self.environment.is_empty() {
            writeln!(f, "Environment")?;
            for problem in &self.environment {
                writeln!(f, "  NO  {problem}")?;
            }
        }

        // This section comes last, so it leaves its final newline to the caller.
        f.write_str("CUDA")?;
        if let Some(version) = &self.cuda.driver {
            write!(f, "\n  ok  a driver for CUDA {version}")?;
        }
        for (ordinal, model) in self.cuda.gpus.iter().enumerate() {
            write!(f, "\n  ok  GPU {ordinal}: {model}")?;
        }
        if let Some(error) = &self.cuda.error {
            write!(f, "\n  NO  {error}")?;
        }
        Ok(())
    }
}

fn write_section(
    f: &mut fmt::Formatter<'_>,
    title: &str,
    probes: &[Probe],
    if_empty: &str,
) -> fmt::Result {
    writeln!(f, "{title}")?;
    if probes.is_empty() {
        writeln!(f, "      {if_empty}")?;
    }
    for probe in probes {
        write_probe(f, probe)?;
    }
    Ok(())
}

fn write_probe(f: &mut fmt::Formatter<'_>, probe: &Probe) -> fmt::Result {
    if let Some(loaded) = &probe.loaded {
        writeln!(f, "  ok  {}", loaded.summary)?;
        for line in &loaded.details {
            writeln!(f, "        {line}")?;
        }
    }
    if let Some(error) = &probe.error {
        writeln!(f, "  NO  {}: {}", probe.selection, error.replace('\n', "\n      "))?;
    }
    Ok(())
}
