"""GShard language models with one beam, in the forms that UniTransformer's params can give."""

import case_gshard
import lingvo.compat as tf
from lingvo import model_registry
from lingvo.core import gshard_builder


@model_registry.RegisterSingleTaskModel
class Counting(case_gshard.Counting):
    """It reads its parent's checkpoints."""

    def Task(self):
        return super().Task().Set(decoder_beam_size=1)


@model_registry.RegisterSingleTaskModel
class Rotary(Counting):
    def Task(self):
        p = super().Task().Set(sinusoid_positional_embedding=True, softmax_bias=True)
        p.Set(gated_gelu=False, activation="sqr_relu", softmax_logit_cap=3.0)
        p.builder.Set(use_rotary_position_emb=True, attention_combine_dims=False)
        return p


@model_registry.RegisterSingleTaskModel
class Relative(Counting):
    """As Lingvo's own dense language models are."""

    def Task(self):
        p = super().Task().Set(positional_embedding=False, num_transformer_layers=3)
        p.builder.Set(relative_attention_type="bias", attention_extra_logit=0.0)
        return p


@model_registry.RegisterSingleTaskModel
class SharedBias(Relative):
    def Task(self):
        p = super().Task().Set(scale_decoder_outputs=False)
        p.builder.Set(relative_attention_type="bias_shared", attention_num_memory_heads=1)
        p.builder.Set(kv_mhd_w_split=[0, -1, -1], relative_attention_max_distance=40)
        return p


class FloatPositions(gshard_builder.DenseBuilder):
    def _GetRopeFn(self, *arguments):
        rotate = super()._GetRopeFn(*arguments)
        return lambda inputs, position: rotate(inputs, tf.cast(position, tf.float32))


@model_registry.RegisterSingleTaskModel
class ExactlyRotary(Rotary):
    def Task(self):
        p = super().Task()
        p.builder.cls = FloatPositions
        return p


class Backwards(gshard_builder.DenseBuilder):
    def _GetRopeFn(self, *arguments):
        rotate = super()._GetRopeFn(*arguments)
        return lambda inputs, position: rotate(inputs, -position)


@model_registry.RegisterSingleTaskModel
class OwnArithmetic(Rotary):
    """Its params and its variables are those of a model that we could run."""

    def Task(self):
        p = super().Task()
        p.builder.cls = Backwards
        return p


@model_registry.RegisterSingleTaskModel
class OtherNorm(Counting):
    def Task(self):
        return super().Task().Set(norm_type="true_ln")
