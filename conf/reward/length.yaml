fn: [length]
correct: null
