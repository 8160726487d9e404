# An example that runs anywhere, GPU or not: two Triton replicas of one repository.
# These models are tiny, and their answers show it. Copy the file, name your own, and run
# `headrace serve -c FILE`. docs/configuration.md explains every key.
version: 1

models:
  small:
    source: HuggingFaceTB/SmolLM2-135M-Instruct
    pools:
      local: {replicas: 2}
  large:
    source: HuggingFaceTB/SmolLM2-360M-Instruct
    pools:
      local: {replicas: 2}

embedders:
  embed:
    source: Xenova/all-MiniLM-L6-v2
    pools:
      local: {replicas: 2}

rerankers:
  rerank:
    source: cross-encoder/ms-marco-MiniLM-L6-v2
    pools:
      local: {replicas: 2}

classifier:
  source: Xenova/all-MiniLM-L6-v2
  default_intent: chat

# The example texts below were written and labelled by a model.
intents:
  grammar:
    model: small
    prompt: Correct the grammar of the user's text. Reply with the corrected text only.
    shots:
      - {user: She go to school every days., assistant: She goes to school every day.}
      - {user: I bought a apples., assistant: I bought an apple.}
      - {user: They was happy with this results., assistant: They were happy with these results.}
      - {user: We need an answers., assistant: We need an answer.}
    examples:
      - He don't like coffee.
      - She have two brother and one sister.
      - I has a problems with it.
      - They is going to the store yesterday.
      - We was very tired after the trip.
      - You is my best friends.
      - There is many reason for this.
      - My manager send me a email last week.
      - The childrens plays in the garden.
      - I am agree with you opinion.
      - This informations are not correct.
      - It were a good ideas.
      - Me and him goes to work by bus.
      - Everyone have their own point of views.
      - I look forward to hear from you.
      - You needs to finish you work.
      - The report were wrote by our team.
      - If I would have time, I will call you.
      - People is using more and more cars in nowadays.
      - Students should to learn many subject at school.
      - He is more taller then his father.
      - We has an meetings tomorrow morning.
      - Their not sure if its ready.
      - I didn't saw nothing there.
      - Thank you for you're help, it mean a lot.
      - Technology have change the way how we lives.
      - You has made a mistakes.
      - The dog bark all night and nobody could slept.

  chat:
    model: large
    examples:
      - What is the capital of Australia?
      - Why is the sky blue?
      - How do I boil an egg?
      - Who wrote Pride and Prejudice?
      - Hello!
      - Hi there, how are you today?
      - Thanks, goodbye.
      - Tell me a joke.
      - Can you explain how vaccines work?
      - Write a short poem about autumn.
      - What's 12 times 14?
      - Recommend a good book for a long flight.
      - How do I reverse a list in Python?
      - When did the Second World War end?
      - What is the difference between a virus and a bacterium?
      - Give me three ideas for dinner.
      - Where is the tallest mountain in Africa?
      - Help me plan a weekend in Lisbon.
      - Is it safe to run every day?
      - What can you do?
      - Translate "good morning" into Spanish.
      - Explain inflation in simple terms.
      - Which planet has the most moons?
      - Should I learn guitar or piano first?
      - Draft an email asking for a day off.
      - Name a few animals that live in the desert.
      - How does a car engine work?
      - My laptop will not turn on. What should I try?

  summarize:
    model: large
    prompt: Summarize the user's text in one short sentence.
    template: "{text}\n\nGive a summary in one sentence."
    max_tokens: 96
    examples:
      - Summarize this article for me.
      - Give me a short summary of the following text.
      - TL;DR of this thread, please.
      - Sum up the main points of these meeting notes.
      - Condense this report into two sentences.
      - What is the gist of the passage below?
      - Shorten this to its key takeaways.
      - Write an abstract for the following paper.
      - >-
        Summarize: The council met on Tuesday to discuss the new budget. Members argued about
        school funding for three hours, and the vote was put off until next month.
      - >-
        Summarize this: Sales rose by a tenth in the third quarter, led by strong demand in Asia,
        while costs stayed flat. The company raised its forecast for the year.
      - >-
        Please summarize the following. Researchers followed two thousand adults for a decade and
        found that those who slept seven hours a night had fewer heart problems.
      - >-
        Summary please: The storm reached the coast overnight, cutting power to thousands of homes.
        Crews expect to restore it by Friday, and schools will stay closed.
      - >-
        Summarise this email. Hi team, the release has moved to March because testing found two
        serious bugs. Please update your plans and tell your customers.
      - >-
        In brief, what does this say? The tenant shall pay rent on the first day of each month,
        and the landlord shall keep the building in good repair.
      - >-
        Summarize: The Roman Empire grew from a small city into a state that ruled the
        Mediterranean. It split in two, and the western half fell in the fifth century.
      - >-
        TL;DR: I ordered a chair in May, it arrived broken in June, and after five calls to
        support I finally got a refund in August.
      - >-
        Summarize the text: Whales travel thousands of miles each year between cold feeding grounds
        and warm waters, where they give birth and raise their young.
      - >-
        Give me the key points: The new phone has a brighter screen and a larger battery, but its
        camera is unchanged and it costs a hundred dollars more.

  related_questions:
    model: small
    prompt: List three questions related to the user's topic.
    max_tokens: 96
    shots:
      - user: Suggest related questions about coffee.
        assistant: |-
          1. Where does coffee come from?
          2. How is coffee roasted?
          3. How much caffeine is in a cup of coffee?
      - user: What else could I ask about the Moon?
        assistant: |-
          1. How did the Moon form?
          2. Why does the Moon have phases?
          3. How far away is the Moon?
    examples:
      - Suggest related questions about climate change.
      - What else could I ask about ancient Egypt?
      - Give me follow-up questions on machine learning.
      - List some questions related to electric cars.
      - What do people also ask about mortgages?
      - Related searches for sourdough bread.
      - Suggest follow-up questions to this one.
      - What other questions should I ask about sleep?
      - More questions like "why do cats purr?"
      - Show similar questions about the French Revolution.
      - Come up with three questions about photosynthesis.
      - What should I ask next about retirement savings?
      - Generate related queries for marathon training.
      - Questions to explore further on jazz history.
      - "Related questions: black holes"
      - Propose further questions on this topic.
      - Which follow-ups would help me learn about databases?
      - Brainstorm questions connected to the ocean.
