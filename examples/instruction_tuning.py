"""QLoRA on rows of `messages`: `python instruction_tuning.py [chats.jsonl]`.

It needs peft and bitsandbytes.
"""

import peft
import transformers
from sample_texts import load

import ipukeras as ik

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"

ik.set_random_seed(0)
rows = load("messages", 80)
four_bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
base = transformers.AutoModelForCausalLM.from_pretrained(
    NAME, quantization_config=four_bits, dtype="float32"
)
lora = peft.LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, target_modules="all-linear")
tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)

model = ik.Model(peft.get_peft_model(base, lora), processor=tokenizer)
model.compile("adamw", None, ["exact_match"], learning_rate=1e-3, generation={"max_new_tokens": 16})
model.fit(rows, batch_size=8, epochs=2, validation_split=0.1)
model.save_pretrained("assistant", merge=True)

# From here on, neither ipukeras nor peft is needed.
chat = transformers.pipeline("text-generation", "assistant")
print(chat(rows[-1]["messages"][:-1])[0]["generated_text"][-1]["content"])
