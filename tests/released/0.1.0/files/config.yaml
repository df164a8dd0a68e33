# Dashes and underscores, aliases, SGLang's flags, and an empty value.
model-path: deepseek-ai/DeepSeek-V3
tensor-parallel-size: 16
dp-size: 8
enable-dp-attention: true
ep_size: 16
kv-cache-dtype: fp8
mem-frac: .85
max-model-len: 32_768
disable-radix-cache: yes
enable-eplb: false
trust-remote-code: true
speculative-algorithm: EAGLE
speculative-num-draft-tokens: 3
served-model-name: "007"
watchdog-timeout: 60
page-size:
