"""Transformers from Hugging Face's library, called with positional tensors for their last hidden state."""

import torch
from torch import nn

from models.weights import Example, seeded, vary_vectors


class Encoder(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state


class Decoder(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids=input_ids, use_cache=False).last_hidden_state


@seeded()
def bert_base(batch: int, length: int) -> Example:
    from transformers import BertConfig, BertModel

    config = BertConfig()
    model = Encoder(BertModel(config, add_pooling_layer=False))
    vary_vectors(model)
    ids = torch.randint(config.vocab_size, (batch, length))
    lengths = torch.randint(length // 2, length, (batch, 1))
    return model.eval(), (ids, (torch.arange(length) < lengths).long())


@seeded()
def llama(batch: int, length: int) -> Example:
    from transformers import LlamaConfig, LlamaModel

    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
    config = LlamaConfig.from_dict({"num_hidden_layers": 8, **sizes})
    model = Decoder(LlamaModel(config))
    vary_vectors(model)
    return model.eval(), (torch.randint(config.vocab_size, (batch, length)),)


@seeded()
def gpt2(batch: int, length: int) -> Example:
    from transformers import GPT2Config, GPT2Model

    config = GPT2Config()
    model = Decoder(GPT2Model(config))
    vary_vectors(model)
    return model.eval(), (torch.randint(config.vocab_size, (batch, length)),)


class Listener(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, spectrogram: torch.Tensor) -> torch.Tensor:
        return self.model(spectrogram).last_hidden_state


@seeded()
def whisper_small_encoder() -> Example:
    """On 30 seconds of sound."""
    from transformers import WhisperConfig
    from transformers.models.whisper.modeling_whisper import WhisperEncoder

    sizes = {"d_model": 768, "encoder_ffn_dim": 3072, "encoder_layers": 12, "encoder_attention_heads": 12}
    model = Listener(WhisperEncoder(WhisperConfig.from_dict(sizes)))
    vary_vectors(model)
    return model.eval(), (torch.randn(1, 80, 3000),)
