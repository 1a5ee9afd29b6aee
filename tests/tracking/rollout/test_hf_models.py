"""Tiny models with random weights, saved as real checkpoints are."""

import string

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoModelForCausalLM, GPT2Config, LlamaConfig, PreTrainedTokenizerFast

WINDOW = 256
TEMPLATE = (
    "<s>{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
VOCABULARY = {token: index for index, token in enumerate(["<s>", "</s>", *string.printable])}
_SHARED = {
    "vocab_size": len(VOCABULARY),
    "bos_token_id": 0,
    "eos_token_id": 1,
    "initializer_range": 0.3,  # large, so that what the model says depends on its prompt
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}


def make_tokenizer(template=TEMPLATE, end="</s>"):
    """One token for each character."""
    vocabulary = {end if token == "</s>" else token: index for token, index in VOCABULARY.items()}
    core = Tokenizer(models.WordLevel(vocabulary, unk_token="?"))
    core.pre_tokenizer = pre_tokenizers.FixedLength(1)
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    core.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token=end, chat_template=template
    )


def save_model(folder, template=TEMPLATE, kind="llama", window=WINDOW, **generation):
    sizes = _SHARED | {"max_position_embeddings": window}
    config = LlamaConfig(intermediate_size=32, **sizes) if kind == "llama" else GPT2Config(**sizes)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(config)
    model.generation_config.update(**generation)
    model.save_pretrained(folder)
    make_tokenizer(template).save_pretrained(folder)
    return str(folder)


def save_adapter(folder, base, tokenizer=None):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(task_type="CAUSAL_LM", target_modules=["v_proj"], init_lora_weights=False)
    with torch.random.fork_rng():
        torch.manual_seed(1)
        model = AutoModelForCausalLM.from_pretrained(base)
        if tokenizer:
            model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
            tokenizer.save_pretrained(folder)
        model = get_peft_model(model, config)
    model.save_pretrained(folder, save_embedding_layers=tokenizer is not None)
    return model.eval()


def greedy(model, prompt, limit, tokenizer=None):
    """What Transformers itself answers."""
    tokenizer = tokenizer or make_tokenizer()
    given = tokenizer(prompt, add_special_tokens=False, return_tensors="pt").input_ids
    output = model.generate(input_ids=given, max_new_tokens=limit, do_sample=False)
    return tokenizer.decode(output[0, given.shape[1] :], skip_special_tokens=True)
