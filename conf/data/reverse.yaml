# Reverse 2 to 5 words, behind three solved lines, as plain text. Needs no download.
train: generated:reverse
chat_template: false
holdout: 0.25
