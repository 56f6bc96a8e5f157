//! RoPE settings, in the layouts of transformers 4 (`rope_scaling`) and 5 (`rope_parameters`).

use super::family::Family;
use super::fields::{Fields, as_positive, missing};
use crate::api::{fail, require};
use crate::{Error, Result};

const ORIGINAL_LEN: &str = "original_max_position_embeddings";

pub(crate) struct RopeSpec {
    /// How many pairs of a head's dimensions turn.
    pub pairs: usize,
    pub base: f64,
    pub scaling: RopeScaling,
    /// A factor on queries and keys, which makes up for flatter attention over long contexts.
    pub magnitude: f64,
}

/// How a pair is slowed down. "Turns" are those that it makes over `original_len` positions.
pub(crate) enum RopeScaling {
    None,
    Linear {
        factor: f64,
    },
    Llama3 {
        factor: f64,
        original_len: f64,
        low_turns: f64,
        high_turns: f64,
    },
    Yarn {
        factor: f64,
        original_len: f64,
        fast_turns: f64,
        slow_turns: f64,
        truncate: bool,
    },
    /// Only the first `turning` pairs turn, as fast as they would if all did.
    Proportional {
        turning: usize,
        factor: f64,
    },
    /// LongRoPE: a divisor for each pair, from `long` if the context exceeds `original_len`.
    PerPair {
        short: Vec<f64>,
        long: Vec<f64>,
        original_len: f64,
    },
}

impl RopeSpec {
    /// `is_local` asks for the RoPE of a family's sliding layers, where they have their own.
    pub(super) fn from_config(
        family: &Family,
        config: &Fields,
        head_dim: usize,
        is_local: bool,
    ) -> Result<Self> {
        let mut rope = config.object("rope_parameters")?.unwrap_or_default();
        if let Some(own) =
            rope.object(if is_local { "sliding_attention" } else { "full_attention" })?
        {
            rope = own;
        } else if is_local {
            rope = Fields::default();
        }
        let old_layout = config.object("rope_scaling")?.filter(|_| !is_local);
        let source = if old_layout.is_some() { "rope_scaling" } else { "rope_parameters" };
        if let Some(scaling) = old_layout {
            rope.0.remove("rope_type");
            rope.0.extend(scaling.0);
        }

        let outer_base =
            config.positive(if is_local { "rope_local_base_freq" } else { "rope_theta" })?;
        let base = rope.positive("rope_theta")?.or(outer_base).unwrap_or(10_000.0);
        let share =
            rope.positive("partial_rotary_factor")?.or(config.positive("partial_rotary_factor")?);
        let share = share.unwrap_or(1.0);
        if rope.text("rope_type")? == Some("proportional") {
            let turning = (head_dim as f64 * share) as usize / 2;
            let factor = rope.positive("factor")?.unwrap_or(1.0);
            let scaling = RopeScaling::Proportional { turning, factor };
            return Ok(Self { pairs: head_dim / 2, base, scaling, magnitude: 1.0 });
        }
        let supported = share == 1.0 || (family.partial_rotary && share < 1.0);
        require!(
            supported,
            Load,
            "a partial_rotary_factor of {share} is not supported for this family"
        );
        let dimensions = (head_dim as f64 * share) as usize;
        require!(
            dimensions.is_multiple_of(2),
            Load,
            "head_dim gives RoPE an odd number of dimensions"
        );

        let scaled = scaling(&rope, config, dimensions / 2);
        let (scaling, magnitude) =
            scaled.map_err(|error| Error::Load(format!("{source}: {error}")))?;
        Ok(Self { pairs: dimensions / 2, base, scaling, magnitude })
    }

    /// The positions that YaRN stretches to, and otherwise none.
    pub(super) fn reach(&self) -> usize {
        match self.scaling {
            RopeScaling::Yarn { factor, original_len, .. } => (factor * original_len) as usize,
            _ => 0,
        }
    }
}

fn scaling(rope: &Fields, config: &Fields, pairs: usize) -> Result<(RopeScaling, f64)> {
    let full_len = config.required_positive("max_position_embeddings")?;
    let original_len =
        config.positive(ORIGINAL_LEN)?.or(rope.positive(ORIGINAL_LEN)?).unwrap_or(full_len);
    let stretch = rope.positive("factor")?.unwrap_or(full_len / original_len);
    let stated_magnitude = rope.positive("attention_factor")?;
    let kind = match rope.text("rope_type")?.or(rope.text("type")?).unwrap_or("default") {
        // Phi-3's first configs called LongRoPE by these names.
        "su" | "yarn" if rope.get("long_factor").is_some() => "longrope",
        kind => kind,
    };
    Ok(match kind {
        "default" => (RopeScaling::None, 1.0),
        "linear" => (RopeScaling::Linear { factor: rope.required_positive("factor")? }, 1.0),
        "llama3" => {
            let factor = rope.required_positive("factor")?;
            let low_turns = rope.required_positive("low_freq_factor")?;
            let high_turns = rope.required_positive("high_freq_factor")?;
            (RopeScaling::Llama3 { factor, original_len, low_turns, high_turns }, 1.0)
        }
        "yarn" => {
            let growth = |weight: f64| 1.0 + 0.1 * weight * libm::log(stretch.max(1.0));
            let weight = |name| rope.get(name).and_then(as_positive);
            let magnitude = match weight("mscale").zip(weight("mscale_all_dim")) {
                Some((above, below)) => growth(above) / growth(below),
                None => growth(1.0),
            };
            let scaling = RopeScaling::Yarn {
                factor: stretch,
                original_len,
                fast_turns: rope.positive("beta_fast")?.unwrap_or(32.0),
                slow_turns: rope.positive("beta_slow")?.unwrap_or(1.0),
                truncate: rope.flag("truncate")?.unwrap_or(true),
            };
            (scaling, stated_magnitude.unwrap_or(magnitude))
        }
        "longrope" => {
            let divisors = |name: &str| {
                let list = rope
                    .list(name, "positive numbers", as_positive)?
                    .ok_or_else(|| missing(name))?;
                require!(list.len() == pairs, Load, "{name} must have {pairs} entries");
                Ok(list)
            };
            let (short, long) = (divisors("short_factor")?, divisors("long_factor")?);
            let magnitude = (1.0 + libm::log(stretch.max(1.0)) / libm::log(original_len)).sqrt();
            (
                RopeScaling::PerPair { short, long, original_len },
                stated_magnitude.unwrap_or(magnitude),
            )
        }
        other => fail!(
            Load,
            "the rope_type {other:?} is not supported; these are: linear, llama3, yarn, longrope, \
             proportional"
        ),
    })
}
